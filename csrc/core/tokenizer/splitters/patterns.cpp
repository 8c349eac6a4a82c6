// Splitters for the regexes that most models use. The scalar version (word_ends.h) goes word by
// word. The AVX2 version (block_rules.h) guesses the word starts of a whole block. From a position
// marked uncertain, the scalar version takes over until the two agree again.
#include "core/tokenizer/splitters/patterns.h"

#include "core/tokenizer/splitters/block_rules.h"
#include "core/tokenizer/splitters/word_ends.h"

namespace hotops::tokenizer {
namespace {

template <class Rules>
[[gnu::noinline, gnu::flatten]] size_t end_of_word(std::string_view text, size_t begin) {
  return word_end(Rules::kRule, CharClasses(), text, begin);
}

template <class Rules>
class Corrector {
 public:
  explicit Corrector(std::string_view text) : text_(text) {}

  // Returns the correct word starts of the block at `base`.
  uint64_t operator()(Guess guess, size_t base) {
    if (is_rescanning_ || guess.uncertain != 0) guess.starts = rescan(guess, base);
    if (guess.starts != 0) last_start_ = base + std::bit_width(guess.starts) - 1;
    return guess.starts;
  }

 private:
  static uint64_t below(size_t bit) { return (uint64_t{1} << bit) - 1; }

  [[gnu::noinline]] uint64_t rescan(Guess guess, size_t base) {
    auto [starts, uncertain] = guess;
    for (uint64_t settled = 0; is_rescanning_ || uncertain != 0;) {
      if (!is_rescanning_) {
        first_uncertain_ = base + std::countr_zero(uncertain);
        settled = below(first_uncertain_ - base) | (first_uncertain_ == 0 ? 1 : 0);
        const uint64_t earlier = starts & settled;
        next_ = end_of_word<Rules>(text_,
                                   earlier != 0 ? base + std::bit_width(earlier) - 1 : last_start_);
        is_rescanning_ = true;
      }
      if (next_ >= std::min(base + kBlockBytes, text_.size())) return starts & settled;

      const uint64_t bit = uint64_t{1} << (next_ - base);
      is_rescanning_ = next_ <= first_uncertain_ || (starts & ~uncertain & bit) == 0;
      starts = (starts & (settled | ~(bit - 1))) | bit;
      settled = bit | (bit - 1);
      uncertain &= ~settled;
      if (is_rescanning_) next_ = end_of_word<Rules>(text_, next_);
    }
    return starts;
  }

  std::string_view text_;
  size_t last_start_ = 0;  // The last word start before the current block.
  bool is_rescanning_ = false;
  size_t first_uncertain_ = 0;
  size_t next_ = 0;  // A word start that the rescan has found but not yet marked.
};

template <class Rules>
class PatternSplitter final : public Splitter {
 public:
  void split(std::string_view text, WordStarts starts) const override {
#ifdef __x86_64__
    if (use_avx2()) return split_with_avx2(text, starts);
#endif
    for (size_t begin = 0; begin < text.size(); begin = end_of_word<Rules>(text, begin)) {
      mark(starts, begin);
    }
  }

  std::optional<WordRule> word_rule() const override { return Rules::kRule; }

 private:
#ifdef __x86_64__
  HOTOPS_AVX2 [[gnu::flatten]] static void split_with_avx2(std::string_view text,
                                                           WordStarts starts) {
    BlockClassifier classify(text);
    Rules rules;
    Corrector<Rules> correct(text);
    ClassMasks now = classify(0);
    for (size_t base = 0; base < text.size(); base += kBlockBytes) {
      const ClassMasks next = classify(base + kBlockBytes);
      const Guess guess = rules(now, next);
      const uint64_t valid = inside(text, base);
      starts[base / kBlockBytes] =
          correct({(guess.starts & valid) | (base == 0 ? 1 : 0), guess.uncertain & valid}, base);
      now = next;
    }
  }
#endif
};

template <class Rules>
SharedSplitter make() {
  return std::make_shared<PatternSplitter<Rules>>();
}

// Files write the line breaks in a pattern either literally or as escapes.
std::string with_escaped_newlines(std::string_view pattern) {
  std::string escaped;
  for (const char byte : pattern) {
    escaped += byte == '\r' ? "\\r" : byte == '\n' ? "\\n" : std::string(1, byte);
  }
  return escaped;
}

}  // namespace

std::vector<KnownPatterns> known_patterns() {
  const std::string contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string prefix = R"([^\r\n\p{L}\p{N}]?)";
  const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  const std::string white = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const auto cl100k = [&](const std::string& digits) {
    return contraction + "|" + prefix + R"(\p{L}+|\p{N})" + digits +
           R"(| ?[^\s\p{L}\p{N}]+[\r\n]*)" + white;
  };
  const auto o200k = [&](const std::string& digits, const std::string& ending) {
    return prefix + upper + "*" + lower + "+" + ending + "|" + prefix + upper + "+" + lower + "*" +
           ending + R"(|\p{N})" + digits + R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*)" + white;
  };
  return {
      {{R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)"},
       make<Gpt2Rules>},
      {{cl100k("{1,3}")}, make<Cl100kRules<3>>},
      {{cl100k("")}, make<Cl100kRules<1>>},
      {{o200k("{1,3}", contraction + "?")}, make<O200kRules<3, true>>},
      {{o200k("", "")}, make<O200kRules<1, false>>},
      {{R"(\p{N}{1,3})", "[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+",
        R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|)"
        R"([^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*)" +
            white},
       make<DeepSeekRules>},
  };
}

SharedSplitter splitters::gpt2() { return make<Gpt2Rules>(); }

std::pair<SharedSplitter, size_t> splitters::for_patterns(std::span<const std::string> patterns) {
  for (const KnownPatterns& known : known_patterns()) {
    const size_t count = known.patterns.size();
    if (count <= patterns.size() &&
        std::ranges::equal(known.patterns, patterns.first(count), {}, {}, with_escaped_newlines)) {
      return {known.splitter(), count};
    }
  }
  return {nullptr, 0};
}

}  // namespace hotops::tokenizer
