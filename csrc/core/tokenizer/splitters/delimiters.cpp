// Splitters that split at fixed characters or pairs of bytes.
#include <set>

#include "core/tokenizer/splitters/block_rules.h"
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {
namespace {

class BeforeSpaces final : public Splitter {
 public:
  explicit BeforeSpaces(bool punctuation) : punctuation_(punctuation) {}

  void split(std::string_view text, WordStarts starts) const override {
#ifdef __x86_64__
    if (use_avx2()) return split_with_avx2(text, starts);
#endif
    const auto is = [&, classes = CharClasses()](size_t i, CharClass any_of) {
      return (text[i] & 0x80) == 0 && (classes[static_cast<uint8_t>(text[i])] & any_of) != 0;
    };
    for (size_t i = 1; i < text.size(); ++i) {
      const bool beside_a_mark = is(i - 1, kSymbol) || (is(i, kSymbol) && text[i - 1] != ' ');
      if (is(i, kWhite) || (punctuation_ && beside_a_mark)) mark(starts, i);
    }
  }

 private:
#ifdef __x86_64__
  HOTOPS_AVX2 void split_with_avx2(std::string_view text, WordStarts starts) const {
    PaddedText padded(text);
    ShiftWithCarry symbol, space;
    for (size_t base = 0; base < text.size(); base += kBlockBytes) {
      const ClassMasks masks = classify_ascii(ByteBlock(padded.block_at(base)));
      const uint64_t beside_a_mark = symbol(masks.symbol) | (masks.symbol & ~space(masks.space));
      starts[base / kBlockBytes] =
          (masks.white | (punctuation_ ? beside_a_mark : 0)) & inside(text, base);
    }
  }
#endif

  bool punctuation_;
};

class BeforeMarker final : public Splitter {
 public:
  BeforeMarker(std::string marker, const std::u32string& joiners) : marker_(std::move(marker)) {
    for (const char32_t& code : joiners) joiners_.insert(to_utf8({&code, 1}));
    for (const std::string& joiner : joiners_) {
      if (joiner == marker_) {
        joins_itself_ = true;
      } else if (joining_bytes_.find(joiner.back()) == std::string::npos) {
        joining_bytes_.push_back(joiner.back());
      }
    }
  }

  void split(std::string_view text, WordStarts starts) const override {
#ifdef __x86_64__
    if (use_avx2()) return split_with_avx2(text, starts);
#endif
    for (size_t i = next_boundary(text, 0); i < text.size(); i = next_boundary(text, i))
      mark(starts, i);
  }

  size_t next_boundary(std::string_view text, size_t from) const override {
    for (size_t i = text.find(marker_, from + 1); i < text.size(); i = text.find(marker_, i + 1)) {
      if (!follows_joiner(text, i)) return i;
    }
    return text.size();
  }

 private:
  bool follows_joiner(std::string_view text, size_t position) const {
    const size_t start = character_start(text, position - 1);
    return joiners_.contains(text.substr(start, position - start));
  }

#ifdef __x86_64__
  HOTOPS_AVX2 void split_with_avx2(std::string_view text, WordStarts starts) const {
    PaddedText padded(text);
    ShiftWithCarry joiner;
    uint64_t markers_before = 0;
    for (size_t base = 0; base < text.size(); base += kBlockBytes) {
      const char* bytes = padded.block_at(base);
      uint64_t markers = inside(text, base);
      for (size_t i = 0; i < marker_.size(); ++i)
        markers &= ByteBlock(bytes + i).equal_to(marker_[i]);
      uint64_t joiners = 0;
      for (const char byte : joining_bytes_) joiners |= ByteBlock(bytes).equal_to(byte);
      const uint64_t repeats =
          follows(markers, std::exchange(markers_before, markers), marker_.size());
      const uint64_t cuts = markers & ~(joins_itself_ ? repeats : 0);
      uint64_t uncertain = cuts & joiner(joiners);
      starts[base / kBlockBytes] |= cuts & ~uncertain;
      for (; uncertain != 0; uncertain &= uncertain - 1) {
        const size_t position = base + std::countr_zero(uncertain);
        if (!follows_joiner(text, position)) mark(starts, position);
      }
    }
  }
#endif

  std::string marker_;
  std::set<std::string, std::less<>> joiners_;
  bool joins_itself_ = false;
  std::string joining_bytes_;  // The last byte of each joiner other than the marker.
};

class BetweenUnjoined final : public Splitter {
 public:
  BetweenUnjoined(const splitters::JoinedBytes& joined, bool in_ascii) : in_ascii_(in_ascii) {
    for (size_t pair = 0; pair < cuts_.size(); ++pair) {
      cuts_[pair] = !joined[pair] && (in_ascii || (pair & 0x8080) != 0) &&
                    !is_continuation(static_cast<char>(pair >> 8));
    }
  }

  // Skips the first and last few bytes, so that it needs no bounds checks. Missing a split is safe.
  void split(std::string_view text, WordStarts starts) const override {
    constexpr size_t kGroup = 16;
    for (size_t base = kGroup; base + kGroup <= text.size(); base += kGroup) {
      const char* bytes = text.data() + base;
      if (!in_ascii_ && is_ascii_run<kGroup>(bytes)) {
        while (base + kGroup + kBlockBytes <= text.size() &&
               is_ascii_run<kBlockBytes>(&text[base + kGroup])) {
          base += kBlockBytes;
        }
        continue;
      }
      uint64_t cuts = 0;
      for (int i = kGroup - 1; i >= 0; --i) {
        cuts = 2 * cuts + cuts_[splitters::byte_pair(bytes[i - 1], bytes[i])];
      }
      starts[base / kBlockBytes] |= cuts << base % kBlockBytes;
    }
  }

  size_t next_boundary(std::string_view text, size_t from) const override {
    for (size_t i = from + 1; i < text.size(); ++i) {
      if (cuts_[splitters::byte_pair(text[i - 1], text[i])] != 0) return i;
    }
    return text.size();
  }

 private:
  std::array<uint8_t, splitters::kBytePairs> cuts_{};
  bool in_ascii_;
};

}  // namespace

SharedSplitter splitters::between_unjoined(const JoinedBytes& joined, bool in_ascii) {
  return std::make_shared<BetweenUnjoined>(joined, in_ascii);
}

SharedSplitter splitters::before_spaces(bool punctuation) {
  return std::make_shared<BeforeSpaces>(punctuation);
}

SharedSplitter splitters::before_marker(std::string marker, const std::u32string& joiners) {
  return std::make_shared<BeforeMarker>(std::move(marker), joiners);
}

}  // namespace hotops::tokenizer
