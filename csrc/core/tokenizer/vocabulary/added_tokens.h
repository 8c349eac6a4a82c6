#pragma once

#include <string>
#include <vector>

#include "core/tokenizer/text/piece.h"
#include "core/tokenizer/vocabulary/pair_filter.h"
#include "core/tokenizer/vocabulary/trie.h"

namespace hotops::tokenizer {

struct AddedToken {
  std::string content;  // Normalized, if it is matched in normalized text.
  TokenId id;
  bool special;
  bool single_word;
  bool lstrip;
  bool rstrip;
};

// Finds the tokens that are matched in the text as they are, ahead of the splitter and the model.
class AddedTokens {
 public:
  // Of two with the same content, the first counts.
  explicit AddedTokens(std::vector<AddedToken> tokens = {});

  bool empty() const { return tokens_.empty(); }

  // Goes through the leftmost, longest matches, and what lies between them.
  void cut(const Piece& piece, bool skip_special, FunctionRef<void(TokenId, const Piece&)> on_token,
           FunctionRef<void(const Piece&)> on_rest) const;

 private:
  std::vector<AddedToken> tokens_;
  Trie contents_;
  PairFilter filter_;
};

}  // namespace hotops::tokenizer
