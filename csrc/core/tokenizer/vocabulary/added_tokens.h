#pragma once

#include <string>
#include <vector>

#include "core/tokenizer/format.h"
#include "core/tokenizer/text/piece.h"
#include "core/tokenizer/vocabulary/pair_filter.h"
#include "core/tokenizer/vocabulary/trie.h"

namespace hotops::tokenizer {

struct AddedToken {
  std::string content;  // Already normalized, for a token that is matched in normalized text.
  TokenId id;
  bool special;
  bool single_word;
  bool lstrip;
  bool rstrip;
};

// Finds added tokens, such as <|endoftext|>, in the text before it is pre-tokenized.
class AddedTokens {
 public:
  // If two tokens have the same content, the first wins.
  explicit AddedTokens(std::vector<AddedToken> tokens = {}, Format format = Format::kVersion1);

  bool empty() const { return tokens_.empty(); }
  const std::vector<AddedToken>& tokens() const { return tokens_; }
  // Its values are indices into tokens().
  const Trie& contents() const { return contents_; }

  // Calls `on_token` for each leftmost-longest match and `on_rest` for the text between matches, in
  // order. With `skip_special`, special tokens are treated as ordinary text.
  void split(const Piece& piece, bool skip_special,
             FunctionRef<void(TokenId, const Piece&)> on_token,
             FunctionRef<void(const Piece&)> on_rest) const;

 private:
  std::vector<AddedToken> tokens_;
  Format format_;
  Trie contents_;
  PairFilter filter_;
};

}  // namespace hotops::tokenizer
