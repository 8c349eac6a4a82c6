#include "core/tokenizer/vocabulary/trie.h"

#include <algorithm>

namespace hotops::tokenizer {
namespace {

constexpr size_t kByteValues = 256;

// The keys below a node, which share their first `depth` bytes.
struct Branch {
  uint32_t node;
  size_t begin;
  size_t end;
  size_t depth;
};

}  // namespace

Trie::Trie(std::vector<Key> keys) : nodes_(2 * kByteValues) {
  std::stable_sort(keys.begin(), keys.end(),
                   [](const Key& first, const Key& second) { return first.text < second.text; });
  size_t first_free = kByteValues;
  std::vector<Branch> pending{{0, 0, keys.size(), 0}};
  std::vector<uint8_t> bytes;
  std::vector<size_t> edges;
  while (!pending.empty()) {
    auto [node, begin, end, depth] = pending.back();
    pending.pop_back();
    if (begin < end && keys[begin].text.size() == depth) nodes_[node].value = keys[begin].value;
    while (begin < end && keys[begin].text.size() == depth) ++begin;
    if (begin == end) continue;

    bytes.clear();
    edges.clear();
    for (size_t i = begin; i < end; ++i) {
      const auto byte = static_cast<uint8_t>(keys[i].text[depth]);
      if (i > begin && byte == bytes.back()) continue;
      bytes.push_back(byte);
      edges.push_back(i);
    }
    edges.push_back(end);
    const uint32_t base = find_free_base(bytes, first_free);
    nodes_[node].base = base;
    for (size_t i = 0; i < bytes.size(); ++i) {
      nodes_[base + bytes[i]].parent = node;
      pending.push_back({base + bytes[i], edges[i], edges[i + 1], depth + 1});
    }
  }
  nodes_.shrink_to_fit();
}

// Finds a base at which all children's slots are free. A single child takes the first free slot.
// For several, only the end of the array is searched, which keeps construction linear.
uint32_t Trie::find_free_base(const std::vector<uint8_t>& bytes, size_t& first_free) {
  const auto is_free = [&](size_t i) { return i >= nodes_.size() || nodes_[i].parent == kFree; };
  while (!is_free(first_free)) ++first_free;
  size_t base = first_free - bytes[0];
  if (bytes.size() > 1) base = std::max(base, nodes_.size() - 2 * kByteValues);
  while (!std::all_of(bytes.begin(), bytes.end(), [&](int byte) { return is_free(base + byte); })) {
    ++base;
  }
  nodes_.resize(std::max(nodes_.size(), base + kByteValues));
  return static_cast<uint32_t>(base);
}

}  // namespace hotops::tokenizer
