#pragma once

#include <vector>

#include "core/common/huge_pages.h"
#include "core/tokenizer/buffer.h"
#include "core/tokenizer/cache/cache_stats.h"
#include "core/tokenizer/cache/word_entry.h"

namespace hotops::tokenizer {

// Remembers the ids of words, for one thread. It is a flat table that grows up to half of its
// budget, with the other half for what doesn't fit in an entry. When either is full, it is emptied.
class WordCache {
 public:
  // A budget too small for one entry, such as 0, turns the cache off.
  explicit WordCache(size_t budget_bytes);

  // A word is most likely in its home, the entry that the low bits of its hash pick.
  std::span<const WordEntry> entries() const { return entries_; }
  const WordEntry& home(const WordKey& key) const {
    return entries_[key.hash() & (entries_.size() - 1)];
  }
  // The entry to compare with a key, given its home, and 0 if they match.
  static const WordEntry& candidate(const WordEntry* home, const WordKey& /*key*/) { return *home; }
  static uint64_t difference(const WordEntry& candidate, const WordKey& key) {
    return candidate.key.difference(key);
  }
  // For a word whose home has been prefetched.
  void prefetch_overflow(const WordKey& key) const {
    const WordEntry& entry = home(key);
    entry.prefetch_overflow(entry.key, overflow_.data());
  }

  // The result is good until the next call.
  std::optional<std::span<const TokenId>> find(std::string_view word, const WordKey& key);
  void insert(std::span<const CachedWord> words);

  // Grows the table to that size at once, or as far as the budget allows.
  void reserve(size_t bytes);

  void add_to(CacheStats& stats) const;

 private:
  using Table = std::vector<WordEntry, HugePageAllocator<WordEntry>>;

  void insert(const CachedWord& word);
  // The entry that has the key, or else a vacant one for it.
  WordEntry& place_of(const WordKey& key);
  void grow_to(size_t entries);
  void clear();

  size_t max_entries_;
  size_t max_overflow_;
  size_t used_entries_ = 0;
  Table entries_;
  Buffer<TokenId> overflow_;
};

}  // namespace hotops::tokenizer
