#pragma once

#include <atomic>
#include <memory>

#include "core/common/huge_pages.h"
#include "core/tokenizer/cache/cache_stats.h"
#include "core/tokenizer/cache/word_entry.h"

namespace hotops::tokenizer {

// A WordCache for many threads at once, so that none has to encode a word that another has met. It
// needs no lock, because it never moves or changes an entry. So it can't grow or be emptied.
class SharedWordTable {
 public:
  // It takes over the words of `smaller`, which other threads may go on using.
  explicit SharedWordTable(size_t budget_bytes,
                           std::shared_ptr<const SharedWordTable> smaller = nullptr);

  // Each thread calls this before it looks up or inserts, and so does its share of setting it up.
  void join();

  std::span<const WordEntry> entries() const { return entries_; }
  const WordEntry& home(const WordKey& key) const {
    return entries_[key.hash() & (entries_.size() - 1)];
  }
  // One that matches no key, unless the key's tail shows that no other thread is writing its home.
  static const WordEntry& candidate(const WordEntry* home, const WordKey& key) {
    // By arithmetic, because a branch would often be mispredicted.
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
  // Inserts none and returns false if it is full.
  bool insert(std::span<const CachedWord> words);

  void add_to(CacheStats& stats) const;

 private:
  // Its count sends any word on to find().
  static constexpr WordEntry kNoMatch{{}, {}, WordEntry::kInlineIds + 1};

  // The tail is written last.
  static uint64_t tail_of(const WordEntry& entry) {
    return __atomic_load_n(&entry.key.tail, __ATOMIC_ACQUIRE);
  }

  void take_over(std::span<const WordEntry> entries, const TokenId* overflow);
  // False if the key is there already.
  bool publish(const WordEntry& entry);

  ZeroedPages table_pages_;
  ZeroedPages overflow_pages_;
  std::span<WordEntry> entries_;
  std::span<TokenId> overflow_;

  std::shared_ptr<const SharedWordTable> smaller_;
  size_t chunks_to_take_;
  std::atomic<size_t> claimed_chunks_ = 0;
  std::atomic<size_t> taken_chunks_ = 0;

  // Apart from the above, which all threads keep reading.
  alignas(128) std::atomic<size_t> used_entries_ = 0;
  std::atomic<size_t> used_overflow_ = 0;
  PagesAhead overflow_ahead_;
};

}  // namespace hotops::tokenizer
