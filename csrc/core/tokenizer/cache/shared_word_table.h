#pragma once

#include <atomic>
#include <memory>

#include "core/common/huge_pages.h"
#include "core/tokenizer/cache/cache_stats.h"
#include "core/tokenizer/cache/word_entry.h"

namespace hotops::tokenizer {

// A lock-free word table that worker threads share, so that a word is encoded only once among them.
// Entries are written once and never moved, so the table can't grow or be cleared. SharedWordCache
// replaces it when it is full.
class SharedWordTable {
 public:
  // The words of `smaller` are copied into this table. Other threads may go on using `smaller`.
  explicit SharedWordTable(size_t budget_bytes,
                           std::shared_ptr<const SharedWordTable> smaller = nullptr);

  // Each thread calls this before using the table, and so helps to fault in its pages and to copy
  // the smaller table's words.
  void attach();

  std::span<const WordEntry> entries() const { return entries_; }
  const WordEntry& home(const WordKey& key) const {
    return entries_[key.hash() & (entries_.size() - 1)];
  }
  // Returns `home` if its tail equals the key's, which proves that no thread is still writing it.
  // Otherwise returns an entry that matches nothing.
  static const WordEntry& candidate(const WordEntry* home, const WordKey& key) {
    // Select without a branch, which would often be mispredicted.
    const uintptr_t mask = tail_of(*home) == key.tail ? UINTPTR_MAX : 0;
    const auto no_match = std::bit_cast<uintptr_t>(&kNoMatch);
    return *std::bit_cast<const WordEntry*>(no_match ^
                                            ((no_match ^ std::bit_cast<uintptr_t>(home)) & mask));
  }
  static uint64_t difference(const WordEntry& candidate, const WordKey& key) {
    return candidate.key.head ^ key.head;
  }
  void prefetch_overflow(const WordKey& key) const {
    candidate(&home(key), key).prefetch_overflow(key, overflow_.data());
  }

  // A word that is being written reads as absent.
  std::optional<std::span<const TokenId>> find(std::string_view word, const WordKey& key) const;
  // If the table is full, inserts nothing and returns false.
  bool insert(std::span<const CachedWord> words);

  void add_to(CacheStats& stats) const;

 private:
  // Its `count` fails the fast path's check, so the word falls back to find().
  static constexpr WordEntry kNoMatch{{}, {}, WordEntry::kInlineIds + 1};

  // An entry's tail is written last, so an acquire load of it makes the rest visible.
  static uint64_t tail_of(const WordEntry& entry) {
    return __atomic_load_n(&entry.key.tail, __ATOMIC_ACQUIRE);
  }

  void migrate(std::span<const WordEntry> entries, const TokenId* overflow);
  // False if the key is there already.
  bool publish(const WordEntry& entry);

  ZeroedPages table_pages_;
  ZeroedPages overflow_pages_;
  std::span<WordEntry> entries_;
  std::span<TokenId> overflow_;

  std::shared_ptr<const SharedWordTable> smaller_;
  size_t chunks_to_migrate_;
  std::atomic<size_t> claimed_chunks_ = 0;
  std::atomic<size_t> migrated_chunks_ = 0;

  // On a cache line of their own, because all threads keep reading the members above.
  alignas(128) std::atomic<size_t> used_entries_ = 0;
  std::atomic<size_t> used_overflow_ = 0;
  PagesAhead overflow_ahead_;
};

}  // namespace hotops::tokenizer
