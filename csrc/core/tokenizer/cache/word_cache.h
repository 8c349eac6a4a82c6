#pragma once

#include <vector>

#include "core/common/huge_pages.h"
#include "core/tokenizer/buffer.h"
#include "core/tokenizer/cache/cache_stats.h"
#include "core/tokenizer/cache/word_entry.h"

namespace hotops::tokenizer {

// A cache from words to ids for one thread: a hash table with linear probing, and an overflow array
// for data that doesn't fit in an entry. Each may grow to half of the memory budget. When either is
// full, the cache is cleared.
class WordCache {
 public:
  // A budget too small for one entry, such as 0, turns the cache off.
  explicit WordCache(size_t budget_bytes);

  // A word is usually in its home slot, which the low bits of its hash select.
  std::span<const WordEntry> entries() const { return entries_; }
  const WordEntry& home(const WordKey& key) const {
    return entries_[key.hash() & (entries_.size() - 1)];
  }
  // The fast path compares a key with candidate(), and difference() is 0 if they match.
  // SharedWordTable has the same two functions.
  static const WordEntry& candidate(const WordEntry* home, const WordKey& /*key*/) { return *home; }
  static uint64_t difference(const WordEntry& candidate, const WordKey& key) {
    return candidate.key.difference(key);
  }
  // Call this after the word's home slot has been prefetched.
  void prefetch_overflow(const WordKey& key) const {
    const WordEntry& entry = home(key);
    entry.prefetch_overflow(entry.key, overflow_.data());
  }

  // The result is valid until the next call.
  std::optional<std::span<const TokenId>> find(std::string_view word, const WordKey& key);
  void insert(std::span<const CachedWord> words);

  // Grows the table to that size at once, or as far as the budget allows.
  void reserve(size_t bytes);

  void add_to(CacheStats& stats) const;

 private:
  using Table = std::vector<WordEntry, HugePageAllocator<WordEntry>>;

  void insert(const CachedWord& word);
  // The entry that holds the key, or the empty one where it would go.
  WordEntry& slot_for(const WordKey& key);
  void grow_to(size_t entries);
  void clear();

  size_t max_entries_;
  size_t max_overflow_;
  size_t used_entries_ = 0;
  Table entries_;
  Buffer<TokenId> overflow_;
};

}  // namespace hotops::tokenizer
