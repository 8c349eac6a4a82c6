// What the word caches' tables are made of.
#pragma once

#include <array>
#include <bit>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>

#include "core/common/portability.h"
#include "core/tokenizer/vocabulary/vocabulary.h"

namespace hotops::tokenizer {

// A short word's bytes, with its length in the last one. For a longer word, its hash and length.
struct WordKey {
  static constexpr size_t kBytes = 16;

  uint64_t head;
  uint64_t tail;

  // Reads kBytes bytes, whatever the length. A long word gets a key that matches no entry.
  static WordKey of_short(const char* bytes, size_t length) {
    const Mask& mask = kMasks[std::min(length, kBytes)];
    WordKey key{};
    std::memcpy(&key, bytes, kBytes);
    return {key.head & mask.head, (key.tail & mask.tail) | mask.length};
  }
  static WordKey of_long(std::string_view word);

  bool is_long() const { return tail >= kLongTag; }
  size_t long_length() const { return tail - kLongTag; }

  uint64_t difference(const WordKey& other) const {
    return (head ^ other.head) | (tail ^ other.tail);
  }

  // Neither factor is ever 0: no text has the byte FF, and no length byte is this high.
  uint64_t hash() const {
    const auto product = __uint128_t{head ^ 0xFF3779B97F4A7C15} * (tail ^ 0xD6E8FEB86659FD93);
    return static_cast<uint64_t>(product ^ product >> 64);
  }

 private:
  static_assert(std::endian::native == std::endian::little);
  static constexpr uint64_t kLongTag = uint64_t{0x80} << 56;

  struct alignas(32) Mask {
    uint64_t head;
    uint64_t tail;
    uint64_t length;
  };

  static constexpr auto kMasks = [] {
    std::array<Mask, kBytes + 1> masks{};
    for (size_t length = 0; length <= kBytes; ++length) {
      masks[length].length = length << 56;
      for (size_t i = 0; i < length % kBytes; ++i) {
        (i < 8 ? masks[length].head : masks[length].tail) |= uint64_t{0xFF} << i % 8 * 8;
      }
    }
    return masks;
  }();
};

struct CachedWord;

// If the ids aren't inline, ids[0] is their index in the cache's overflow, where a long word's
// bytes follow them.
struct alignas(32) WordEntry {
  static constexpr size_t kInlineIds = 3;

  WordKey key;
  std::array<TokenId, kInlineIds> ids;
  uint32_t count;

  bool is_used() const { return key.tail != 0; }

  // These are told the entry's key, which in a shared table may only be read atomically.
  bool overflows(const WordKey& own) const { return own.is_long() || count > kInlineIds; }

  void prefetch_overflow(const WordKey& own, const TokenId* overflow) const {
    __builtin_prefetch(overflow + ids[0] * static_cast<size_t>(overflows(own)));
  }

  CachedWord word(const WordKey& own, const TokenId* overflow) const;
};

// A word on its way into a cache, or out of one.
struct CachedWord {
  static constexpr size_t kMostBytes = 1024;

  std::string_view text;  // Needed only if the key is long.
  WordKey key;
  std::span<const TokenId> ids;

  // For a word with this key. Another long word may have the same.
  std::optional<std::span<const TokenId>> ids_if(std::string_view word) const {
    if (key.is_long() && word != text) return std::nullopt;
    return ids;
  }

  bool is_too_long() const { return text.size() > kMostBytes; }

  // In ids.
  size_t overflow_size() const {
    if (key.is_long()) return ids.size() + ceil_div(text.size(), sizeof(TokenId));
    return ids.size() > WordEntry::kInlineIds ? ids.size() : 0;
  }

  // Writes overflow_size() ids.
  void write_overflow(TokenId* out) const {
    if (overflow_size() == 0) return;
    for (const TokenId id : ids) *out++ = id;
    if (key.is_long()) std::memcpy(out, text.data(), text.size());
  }

  WordEntry entry(size_t overflow_index) const {
    WordEntry made{key, {static_cast<TokenId>(overflow_index)}, static_cast<uint32_t>(ids.size())};
    if (made.overflows(key) || ids.empty()) return made;
    for (size_t i = 0; i < made.ids.size(); ++i) made.ids[i] = ids[std::min(i, ids.size() - 1)];
    return made;
  }
};

inline CachedWord WordEntry::word(const WordKey& own, const TokenId* overflow) const {
  const TokenId* first = overflows(own) ? overflow + ids[0] : ids.data();
  const size_t length = own.is_long() ? own.long_length() : 0;
  return {{reinterpret_cast<const char*>(first + count), length}, own, {first, count}};
}

// A cache's budget is half for its entries, and half for its overflow.
inline size_t entries_within(size_t budget_bytes) {
  return std::bit_floor(std::max<size_t>(budget_bytes / 2 / sizeof(WordEntry), 1));
}
inline size_t overflow_within(size_t budget_bytes) {
  return std::min<size_t>(budget_bytes / 2 / sizeof(TokenId), INT32_MAX);
}

}  // namespace hotops::tokenizer
