#include "core/tokenizer/added_tokens.h"

#include <utility>

namespace hotops::tokenizer {

void AddedTokens::add(std::string_view content, TokenId id) {
  size_t node = 0;
  for (const char byte : content) {
    const auto [edge, is_new] =
        children_.try_emplace(node * 256 + static_cast<uint8_t>(byte), ids_.size());
    if (is_new) ids_.push_back(kNoToken);
    node = edge->second;
  }
  ids_[node] = id;
  if (!std::exchange(is_first_byte_[static_cast<uint8_t>(content[0])], true)) {
    first_bytes_.push_back(content[0]);
  }
}

size_t AddedTokens::next_candidate(std::string_view text, size_t from) const {
  if (first_bytes_.empty()) return text.size();
  if (first_bytes_.size() == 1) return text.find(first_bytes_[0], from);
  while (from < text.size() && !is_first_byte_[static_cast<uint8_t>(text[from])]) ++from;
  return from;
}

AddedTokens::Match AddedTokens::find(std::string_view text, size_t from) const {
  for (size_t begin = next_candidate(text, from); begin < text.size();
       begin = next_candidate(text, begin + 1)) {
    Match longest{begin, begin, kNoToken};
    size_t node = 0;
    for (size_t i = begin; i < text.size(); ++i) {
      const auto edge = children_.find(node * 256 + static_cast<uint8_t>(text[i]));
      if (edge == children_.end()) break;
      node = edge->second;
      if (ids_[node] != kNoToken) longest = {begin, i + 1, ids_[node]};
    }
    if (longest.id != kNoToken) return longest;
  }
  return {text.size(), text.size(), kNoToken};
}

}  // namespace hotops::tokenizer
