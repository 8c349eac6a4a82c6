#pragma once

#include <array>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/tokenizer/vocabulary.h"

namespace hotops::tokenizer {

// Finds the tokens that are matched in the text as they are, ahead of the splitter and the model.
class AddedTokens {
 public:
  struct Match {
    size_t begin;
    size_t end;
    TokenId id;
  };

  void add(std::string_view content, TokenId id);

  // The leftmost match at or after `from`, and the longest there. Without one, begin is the
  // text's size.
  Match find(std::string_view text, size_t from) const;

 private:
  static constexpr TokenId kNoToken = -1;

  size_t next_candidate(std::string_view text, size_t from) const;

  // A trie: children_ maps node * 256 + byte to a node, and ids_ has the token that ends at each.
  std::unordered_map<size_t, size_t> children_;
  std::vector<TokenId> ids_{kNoToken};
  std::string first_bytes_;
  std::array<bool, 256> is_first_byte_{};
};

}  // namespace hotops::tokenizer
