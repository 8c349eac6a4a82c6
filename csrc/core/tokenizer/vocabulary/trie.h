#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "core/common/portability.h"
#include "core/tokenizer/vocabulary/vocabulary.h"

namespace hotops::tokenizer {

// A double-array trie that finds the keys that are prefixes of a text. The child of node n for byte
// b is at index n.base + b, and exists if its `parent` is n.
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

  static constexpr uint32_t kFree = UINT32_MAX;

  struct Node {
    uint32_t base = 0;
    uint32_t parent = kFree;
    TokenId value = kNoToken;
  };

  // If two keys are equal, the first wins. An empty key never matches.
  explicit Trie(std::vector<Key> keys = {});

  // Visits the matching keys from the shortest to the longest.
  template <class Visit>
  void for_each_prefix(std::string_view text, const Visit& visit) const {
    for_each_prefix(nodes_.data(), text, visit);
  }
  Prefix longest_prefix(std::string_view text) const { return longest_prefix(nodes_.data(), text); }

  // The same two on a copy of nodes(), such as one on a GPU.
  std::span<const Node> nodes() const { return nodes_; }

  template <class Visit>
  HOTOPS_HOST_DEVICE static void for_each_prefix(const Node* nodes, std::string_view text,
                                                 const Visit& visit) {
    uint32_t node = 0;
    for (size_t length = 0; length < text.size();) {
      const uint32_t child = nodes[node].base + static_cast<uint8_t>(text[length++]);
      if (nodes[child].parent != node) return;
      node = child;
      if (nodes[node].value != kNoToken) visit(Prefix{length, nodes[node].value});
    }
  }

  HOTOPS_HOST_DEVICE static Prefix longest_prefix(const Node* nodes, std::string_view text) {
    Prefix longest;
    for_each_prefix(nodes, text, [&](Prefix prefix) { longest = prefix; });
    return longest;
  }

 private:
  uint32_t find_free_base(const std::vector<uint8_t>& bytes, size_t& first_free);

  std::vector<Node> nodes_;
};

}  // namespace hotops::tokenizer
