#include "core/tokenizer/vocabulary.h"

namespace hotops::tokenizer {

void Vocabulary::add(const std::string& token, TokenId id) {
  if (id >= size()) entries_.resize(id + 1);
  entries_[id].token = token;
  ids_[token] = id;
}

std::optional<TokenId> Vocabulary::id_of(const std::string& token) const {
  const auto found = ids_.find(token);
  if (found == ids_.end()) return std::nullopt;
  return found->second;
}

std::optional<std::string_view> Vocabulary::token_of(int64_t id) const {
  if (id < 0 || id >= size()) return std::nullopt;
  return entries_[id].token;
}

}  // namespace hotops::tokenizer
