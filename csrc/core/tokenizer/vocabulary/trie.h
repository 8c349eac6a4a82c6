#pragma once

#include <string_view>
#include <vector>

#include "core/tokenizer/vocabulary/vocabulary.h"

namespace hotops::tokenizer {

// Finds the keys that a text starts with. It is a double array: a node's child for a byte lies at
// its base plus that byte, if the node there names it as its parent.
class Trie {
 public:
  struct Key {
    std::string_view text;
    TokenId value;
  };

  struct Prefix {
    size_t length = 0;
    TokenId value = kNoToken;
  };

  // Of equal keys the first counts, and an empty one never matches.
  explicit Trie(std::vector<Key> keys = {});

  // From the shortest to the longest.
  template <class Visit>
  void for_each_prefix(std::string_view text, const Visit& visit) const {
    const Node* nodes = nodes_.data();
    uint32_t node = 0;
    for (size_t length = 0; length < text.size();) {
      const uint32_t child = nodes[node].base + static_cast<uint8_t>(text[length++]);
      if (nodes[child].parent != node) return;
      node = child;
      if (nodes[node].value != kNoToken) visit(Prefix{length, nodes[node].value});
    }
  }

  Prefix longest_prefix(std::string_view text) const {
    Prefix longest;
    for_each_prefix(text, [&](Prefix prefix) { longest = prefix; });
    return longest;
  }

 private:
  static constexpr uint32_t kVacant = UINT32_MAX;

  struct Node {
    uint32_t base = 0;
    uint32_t parent = kVacant;
    TokenId value = kNoToken;
  };

  uint32_t base_with_room(const std::vector<uint8_t>& bytes, size_t& first_vacant);

  std::vector<Node> nodes_;
};

}  // namespace hotops::tokenizer
