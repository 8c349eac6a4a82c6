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

// The output buffers and workspace of a model.
struct TokenSink {
  Buffer<TokenId>& ids;
  Buffer<Span>* spans;  // Each token's byte range in the word. Null if offsets aren't needed.
  Buffer<uint64_t>& workspace;

  void add(TokenId id, Span span) const {
    ids.push_back(id);
    if (spans != nullptr) spans->push_back(span);
  }
};

class Merger;

// What a BPE over raw bytes is made of. It borrows from the model.
struct ByteBpeParts {
  std::span<const TokenId> byte_ids;
  const Merger& merger;
  const Vocabulary& whole_words;  // The words that encode to one token.
};

// Turns one word into tokens.
class Model {
 public:
  virtual ~Model() = default;

  // `word` is not empty.
  virtual void encode(std::string_view word, const TokenSink& sink) const = 0;

  // Encodes a batch of words without spans, which some models do faster. Sets ends[i] to
  // sink.ids.size() after word i.
  virtual void encode_words(std::span<const std::string_view> words, const TokenSink& sink,
                            std::span<size_t> ends) const {
    for (size_t i = 0; i < words.size(); ++i) {
      encode(words[i], sink);
      ends[i] = sink.ids.size();
    }
  }

  // Splitters that divide words further at points that no token can span, so the ids stay the same.
  // Shorter words repeat more often, which raises the cache's hit rate.
  virtual std::vector<SharedSplitter> safe_splitters() const { return {}; }

  // An equivalent model that reads raw bytes, so that the ByteLevel mapping can be skipped. It
  // gives no spans. Null if there is none.
  virtual std::unique_ptr<const Model> for_raw_bytes() const { return nullptr; }

  // Only a model that for_raw_bytes() has made has these.
  virtual std::optional<ByteBpeParts> byte_bpe_parts() const { return std::nullopt; }

  // An equivalent model that reads each space as `marker`, so that the replacement can be skipped.
  // Null if there is none.
  virtual std::unique_ptr<const Model> for_raw_spaces(const std::string& /*marker*/) const {
    return nullptr;
  }

  // Whether a trace shows the covered text for this token, in place of its vocabulary entry.
  virtual bool reports_source_text(TokenId /*id*/, std::string_view /*word*/, Span /*span*/) const {
    return false;
  }
};

// The unknown token. A file may name one that isn't in its vocabulary, which is an error only when
// a text needs it.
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
