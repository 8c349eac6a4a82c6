// The Unigram model: Viterbi search for the tokens with the highest total score. Rounding in the
// running sum decides ties, so splitting a word could change its ids, and there are no safe
// splitters.
#include <bit>

#include "core/tokenizer/models/byte_fallback.h"
#include "core/tokenizer/models/models.h"
#include "core/tokenizer/vocabulary/trie.h"

namespace hotops::tokenizer::models {
namespace {

constexpr double kUnknownPenalty = 10;

// For each position in a word, the best path that ends there: its score and its last step.
class Lattice {
 public:
  Lattice(size_t length, Buffer<uint64_t>& workspace)
      : steps_(workspace.make_room(2 * (length + 1))), scores_(steps_ + length + 1) {
    std::fill_n(steps_, length + 1, 0);
    scores_[0] = std::bit_cast<uint64_t>(0.0);
  }

  double score(size_t end) const { return std::bit_cast<double>(scores_[end]); }
  size_t length(size_t position) const { return steps_[position] >> 32; }
  TokenId id(size_t position) const { return static_cast<TokenId>(steps_[position]); }

  void offer(size_t begin, size_t length, TokenId id, double total) {
    const size_t end = begin + length;
    if (steps_[end] != 0 && !(total > score(end))) return;
    steps_[end] = length << 32 | static_cast<uint32_t>(id);
    scores_[end] = std::bit_cast<uint64_t>(total);
  }

  // Backtracks from `end`, storing each step at its start so that the path can be read forwards.
  void reverse_path(size_t end) {
    for (uint64_t step = std::exchange(steps_[end], 0); end > 0;) {
      end -= step >> 32;
      std::swap(step, steps_[end]);
    }
  }

 private:
  uint64_t* steps_;
  uint64_t* scores_;
};

Trie all_tokens(const Vocabulary& vocabulary) {
  std::vector<Trie::Key> keys;
  vocabulary.for_each([&](std::string_view token, TokenId id) { keys.push_back({token, id}); });
  return Trie(std::move(keys));
}

class Unigram final : public Model {
 public:
  Unigram(SharedVocabulary vocabulary, std::vector<double> scores, std::optional<TokenId> unknown,
          bool byte_fallback)
      : vocabulary_(std::move(vocabulary)),
        tokens_(all_tokens(*vocabulary_)),
        scores_(std::move(scores)),
        unknown_(unknown.value_or(kNoToken)),
        unknown_score_(scores_.empty() ? 0 : std::ranges::min(scores_) - kUnknownPenalty),
        bytes_(*vocabulary_, byte_fallback) {}

  void encode(std::string_view word, const TokenSink& sink) const override {
    check_word_length(word);
    Lattice lattice(word.size(), sink.workspace);
    fill(lattice, word);
    lattice.reverse_path(word.size());
    for (size_t begin = 0, end = 0; begin < word.size(); begin = end) {
      end = begin + lattice.length(begin);
      if (lattice.id(begin) != unknown_) {
        sink.add(lattice.id(begin), {begin, end});
        continue;
      }
      while (end < word.size() && lattice.id(end) == unknown_) end += lattice.length(end);
      add_unknown(word.substr(begin, end - begin), {begin, end}, sink);
    }
  }

  // The unknown token's id may also be that of a byte-fallback token.
  bool reports_source_text(TokenId id, std::string_view word, Span span) const override {
    return id == unknown_ && !bytes_.covers(word.substr(span.begin, span.end - span.begin));
  }

 private:
  void fill(Lattice& lattice, std::string_view word) const {
    for (size_t begin = 0; begin < word.size();) {
      const size_t character = utf8_length(word[begin]);
      const double so_far = lattice.score(begin);
      bool is_known = false;
      tokens_.for_each_prefix(word.substr(begin), [&](Trie::Prefix token) {
        lattice.offer(begin, token.length, token.value, scores_[token.value] + so_far);
        is_known |= token.length == character;
      });
      if (!is_known) {
        lattice.offer(begin, character, unknown_, unknown_score_ + so_far);
        if (lattice.id(begin + character) == kNoToken) {
          throw std::invalid_argument("the text needs the unknown token, but model.unk_id is null");
        }
      }
      begin += character;
    }
  }

  void add_unknown(std::string_view text, Span span, const TokenSink& sink) const {
    if (const std::optional<TokenId> id = vocabulary_->id_of(text)) return sink.add(*id, span);
    if (!bytes_.covers(text)) return sink.add(unknown_, span);
    for (const char byte : text) sink.add(bytes_[byte], span);
  }

  SharedVocabulary vocabulary_;
  Trie tokens_;
  std::vector<double> scores_;
  TokenId unknown_;
  double unknown_score_;
  ByteFallback bytes_;
};

}  // namespace

std::unique_ptr<const Model> unigram(SharedVocabulary vocabulary, std::vector<double> scores,
                                     std::optional<TokenId> unknown, bool byte_fallback) {
  return std::make_unique<Unigram>(std::move(vocabulary), std::move(scores), unknown,
                                   byte_fallback);
}

}  // namespace hotops::tokenizer::models
