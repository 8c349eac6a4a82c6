// The WordLevel model, which looks up whole words, and WordPiece, which greedily takes the longest
// known prefix.
#include "core/tokenizer/models/models.h"
#include "core/tokenizer/vocabulary/trie.h"

namespace hotops::tokenizer::models {
namespace {

class WordLevel final : public Model {
 public:
  WordLevel(SharedVocabulary vocabulary, const std::string& unknown)
      : vocabulary_(std::move(vocabulary)), unknown_(*vocabulary_, unknown) {}

  void encode(std::string_view word, const TokenSink& sink) const override {
    const std::optional<TokenId> id = vocabulary_->id_of(word);
    sink.add(id ? *id : unknown_.id(), {0, word.size()});
  }

 private:
  SharedVocabulary vocabulary_;
  UnknownToken unknown_;
};

Trie tokens_after(const Vocabulary& vocabulary, std::string_view prefix) {
  std::vector<Trie::Key> keys;
  vocabulary.for_each([&](std::string_view token, TokenId id) {
    if (token.starts_with(prefix)) keys.push_back({token.substr(prefix.size()), id});
  });
  return Trie(std::move(keys));
}

class WordPiece final : public Model {
 public:
  WordPiece(const Vocabulary& vocabulary, const std::string& unknown, const std::string& prefix,
            size_t max_characters)
      : first_pieces_(tokens_after(vocabulary, "")),
        later_pieces_(tokens_after(vocabulary, prefix)),
        unknown_(vocabulary, unknown),
        max_characters_(max_characters) {}

  void encode(std::string_view word, const TokenSink& sink) const override {
    const size_t first = sink.ids.size();
    if (!is_too_long(word) && add_pieces(word, sink)) return;
    if (sink.spans != nullptr) sink.spans->drop_last(sink.ids.size() - first);
    sink.ids.drop_last(sink.ids.size() - first);
    sink.add(unknown_.id(), {0, word.size()});
  }

 private:
  bool is_too_long(std::string_view word) const {
    return word.size() > max_characters_ &&
           word.size() - std::count_if(word.begin(), word.end(), is_continuation) > max_characters_;
  }

  bool add_pieces(std::string_view word, const TokenSink& sink) const {
    for (size_t begin = 0; begin < word.size();) {
      const Trie& pieces = begin == 0 ? first_pieces_ : later_pieces_;
      const Trie::Prefix piece = pieces.longest_prefix(word.substr(begin));
      if (piece.length == 0) return false;
      sink.add(piece.value, {begin, begin + piece.length});
      begin += piece.length;
    }
    return true;
  }

  Trie first_pieces_;
  Trie later_pieces_;
  UnknownToken unknown_;
  size_t max_characters_;
};

}  // namespace

std::unique_ptr<const Model> word_piece(const Vocabulary& vocabulary, const std::string& unknown,
                                        const std::string& prefix, size_t max_characters) {
  return std::make_unique<WordPiece>(vocabulary, unknown, prefix, max_characters);
}

std::unique_ptr<const Model> word_level(SharedVocabulary vocabulary, const std::string& unknown) {
  return std::make_unique<WordLevel>(std::move(vocabulary), unknown);
}

}  // namespace hotops::tokenizer::models
