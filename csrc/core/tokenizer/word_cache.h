#pragma once

#include <array>
#include <bit>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/common/huge_pages.h"
#include "core/tokenizer/buffer.h"
#include "core/tokenizer/cache_stats.h"
#include "core/tokenizer/vocabulary.h"

namespace hotops::tokenizer {

// Remembers the ids of words, for one thread. It is a flat table that grows up to half of its
// budget, with the other half for what doesn't fit in an entry. When either is full, it is emptied.
class WordCache {
 public:
  static constexpr size_t kKeyBytes = 16;
  static constexpr size_t kInlineIds = 3;
  static constexpr size_t kLongestWord = 1024;

  // A short word's bytes, with its length in the last one. For a longer word, its hash and length.
  struct Key {
    uint64_t head;
    uint64_t tail;

    uint64_t difference(const Key& other) const {
      return (head ^ other.head) | (tail ^ other.tail);
    }

    // Neither factor is ever 0: no text has the byte FF, and no length byte is this high.
    uint64_t hash() const {
      const auto product = __uint128_t{head ^ 0xFF3779B97F4A7C15} * (tail ^ 0xD6E8FEB86659FD93);
      return static_cast<uint64_t>(product ^ product >> 64);
    }
  };

  // If the ids aren't inline, ids[0] is their index in overflow_; a long word's bytes follow them.
  struct alignas(32) Entry {
    Key key;
    std::array<TokenId, kInlineIds> ids;
    uint32_t count;

    bool is_used() const { return key.tail != 0; }
  };

  // Reads kKeyBytes bytes, whatever the length. A long word gets a key that matches no entry.
  static Key short_key(const char* bytes, size_t length) {
    const KeyMask& mask = kKeyMasks[std::min(length, kKeyBytes)];
    Key key{};
    std::memcpy(&key, bytes, kKeyBytes);
    return {key.head & mask.head, (key.tail & mask.tail) | mask.length};
  }
  static Key long_key(std::string_view word);

  // A budget too small for one entry, such as 0, turns the cache off.
  explicit WordCache(size_t budget_bytes);

  // A word is most likely in the entry that the low bits of its hash pick.
  std::span<const Entry> entries() const { return entries_; }
  const Entry& home(const Key& key) const { return entries_[key.hash() & (entries_.size() - 1)]; }
  // For a word whose entry has been prefetched.
  void prefetch_overflow(const Key& key) const;

  // The result is good until the next call.
  std::optional<std::span<const TokenId>> find(std::string_view word, const Key& key);
  void insert(std::string_view word, const Key& key, std::span<const TokenId> ids);

  // Grows the table to that size at once, or as far as the budget allows.
  void reserve(size_t bytes);

  void add_to(CacheStats& stats) const;

 private:
  static_assert(std::endian::native == std::endian::little);

  struct alignas(32) KeyMask {
    uint64_t head;
    uint64_t tail;
    uint64_t length;
  };

  static constexpr auto kKeyMasks = [] {
    std::array<KeyMask, kKeyBytes + 1> masks{};
    for (size_t length = 0; length <= kKeyBytes; ++length) {
      masks[length].length = length << 56;
      for (size_t i = 0; i < length % kKeyBytes; ++i) {
        (i < 8 ? masks[length].head : masks[length].tail) |= uint64_t{0xFF} << i % 8 * 8;
      }
    }
    return masks;
  }();

  using Table = std::vector<Entry, HugePageAllocator<Entry>>;

  // The entry that has the key, or else a vacant one for it.
  Entry& place_of(const Key& key);
  void grow_to(size_t entries);
  void clear();

  size_t max_entries_;
  size_t max_overflow_;
  size_t used_entries_ = 0;
  Table entries_;
  Buffer<TokenId> overflow_;
};

}  // namespace hotops::tokenizer
