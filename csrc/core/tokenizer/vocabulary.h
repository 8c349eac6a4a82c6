#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace hotops::tokenizer {

using TokenId = int32_t;

// Tokens by id and ids by token, spelled as in tokenizer.json. Ids may have gaps.
class Vocabulary {
 public:
  // Takes the place of an earlier token with this id, and of an earlier id of this token.
  void add(const std::string& token, TokenId id);
  void mark_special(TokenId id) { entries_[id].special = true; }

  // The highest id plus one.
  TokenId size() const { return static_cast<TokenId>(entries_.size()); }
  std::optional<TokenId> id_of(const std::string& token) const;
  std::optional<std::string_view> token_of(int64_t id) const;
  bool is_special(TokenId id) const { return entries_[id].special; }

 private:
  struct Entry {
    std::optional<std::string> token;
    bool special = false;
  };

  std::vector<Entry> entries_;
  std::unordered_map<std::string, TokenId> ids_;
};

}  // namespace hotops::tokenizer
