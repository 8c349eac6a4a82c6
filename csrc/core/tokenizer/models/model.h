#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "core/tokenizer/splitters/splitter.h"
#include "core/tokenizer/text/piece.h"
#include "core/tokenizer/vocabulary/vocabulary.h"

namespace hotops::tokenizer {

using SharedVocabulary = std::shared_ptr<const Vocabulary>;

// Where a model puts a word's tokens.
struct TokenSink {
  Buffer<TokenId>& ids;
  Buffer<Span>* spans;  // The bytes of the word that each covers, if they are wanted.
  Buffer<uint64_t>& workspace;

  void add(TokenId id, Span span) const {
    ids.push_back(id);
    if (spans != nullptr) spans->push_back(span);
  }
};

// Turns one word into tokens.
class Model {
 public:
  virtual ~Model() = default;

  // `word` is not empty.
  virtual void encode(std::string_view word, const TokenSink& sink) const = 0;

  // Several words without spans, which some models do faster. ends[i] becomes the number of ids in
  // the sink after word i.
  virtual void encode_words(std::span<const std::string_view> words, const TokenSink& sink,
                            std::span<size_t> ends) const {
    for (size_t i = 0; i < words.size(); ++i) {
      encode(words[i], sink);
      ends[i] = sink.ids.size();
    }
  }

  // These add cuts that can't change any id: short words repeat more often.
  virtual std::vector<SharedSplitter> safe_cuts() const { return {}; }

  // The same model for words whose bytes are not spelled in GPT-2's alphabet, without spans. Null
  // if there is none.
  virtual std::unique_ptr<const Model> for_raw_bytes() const { return nullptr; }

  // The same model, but it reads each space as `marker`. Null if there is none.
  virtual std::unique_ptr<const Model> for_raw_spaces(const std::string& /*marker*/) const {
    return nullptr;
  }

  // Whether this token is shown as the text that it covers.
  virtual bool shows_its_text(TokenId /*id*/, std::string_view /*word*/, Span /*span*/) const {
    return false;
  }
};

// A file may name one that its vocabulary lacks. That is an error only once a text needs it.
class UnknownToken {
 public:
  UnknownToken(const Vocabulary& vocabulary, std::string token)
      : id_(vocabulary.id_of(token)), token_(std::move(token)) {}

  TokenId id() const {
    if (id_) return *id_;
    throw std::invalid_argument("the text needs the unknown token, but \"" + token_ +
                                "\" is not in the vocabulary");
  }

 private:
  std::optional<TokenId> id_;
  std::string token_;
};

inline void check_word_length(std::string_view word) {
  if (word.size() <= INT32_MAX) return;
  throw std::invalid_argument("a single word has " + std::to_string(word.size()) +
                              " bytes; the limit is 2 GiB");
}

}  // namespace hotops::tokenizer
