// The keys and entries of the word caches' hash tables.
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

// A word of under 16 bytes is its own key: its bytes, with the length in the last byte. A longer
// word's key is its hash and its length.
struct WordKey {
  static constexpr size_t kBytes = 16;

  uint64_t head;
  uint64_t tail;

  // Always reads kBytes bytes. If the word is too long, the key matches no entry.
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

  // Neither operand can be 0: UTF-8 has no byte FF, and no length byte is as high as D6.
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

// Up to kInlineIds ids of a short word are stored inline. Otherwise ids[0] is an index into the
// cache's overflow array, which holds the ids followed by a long word's bytes.
struct alignas(32) WordEntry {
  static constexpr size_t kInlineIds = 3;

  WordKey key;
  std::array<TokenId, kInlineIds> ids;
  uint32_t count;

  bool is_used() const { return key.tail != 0; }

  // These take the entry's key as an argument, because a shared table must load it atomically.
  bool overflows(const WordKey& entry_key) const {
    return entry_key.is_long() || count > kInlineIds;
  }

  void prefetch_overflow(const WordKey& entry_key, const TokenId* overflow) const {
    __builtin_prefetch(overflow + ids[0] * static_cast<size_t>(overflows(entry_key)));
  }

  CachedWord word(const WordKey& entry_key, const TokenId* overflow) const;
};

// A view of a word and its ids, for inserting into a cache or reading from one.
struct CachedWord {
  static constexpr size_t kMaxWordBytes = 1024;

  std::string_view text;  // Needed only if the key is long.
  WordKey key;
  std::span<const TokenId> ids;

  // Returns the ids if `word`, which has the same key, is this word. Long words' keys can collide.
  std::optional<std::span<const TokenId>> ids_if(std::string_view word) const {
    if (key.is_long() && word != text) return std::nullopt;
    return ids;
  }

  bool is_too_long() const { return text.size() > kMaxWordBytes; }

  // The space needed in the overflow array, counted in ids.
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

inline CachedWord WordEntry::word(const WordKey& entry_key, const TokenId* overflow) const {
  const TokenId* first = overflows(entry_key) ? overflow + ids[0] : ids.data();
  const size_t length = entry_key.is_long() ? entry_key.long_length() : 0;
  return {{reinterpret_cast<const char*>(first + count), length}, entry_key, {first, count}};
}

// Half of a cache's memory budget goes to its entries, and half to its overflow array.
inline size_t entries_within(size_t budget_bytes) {
  return std::bit_floor(std::max<size_t>(budget_bytes / 2 / sizeof(WordEntry), 1));
}
inline size_t overflow_within(size_t budget_bytes) {
  return std::min<size_t>(budget_bytes / 2 / sizeof(TokenId), INT32_MAX);
}

}  // namespace hotops::tokenizer
