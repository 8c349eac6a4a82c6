#pragma once

#include <atomic>

#include "core/common/huge_pages.h"
#include "core/tokenizer/cache_stats.h"
#include "core/tokenizer/word_entry.h"

namespace hotops::tokenizer {

// A WordCache for many threads at once, so that each word is paid for once and not by each thread.
// It needs no lock, because it never moves or changes an entry. So it can't grow or be emptied.
class SharedWords {
 public:
  explicit SharedWords(size_t budget_bytes);

  // Each thread calls this before any other method.
  void join();

  std::span<const WordEntry> entries() const { return entries_; }
  const WordEntry& home(const WordKey& key) const {
    return entries_[key.hash() & (entries_.size() - 1)];
  }
  // A vacant entry, unless the key's tail shows that no other thread is writing this one.
  static const WordEntry& readable(const WordEntry& entry, const WordKey& key) {
    // By arithmetic, because a branch would often be mispredicted.
    const uintptr_t mask = tail_of(entry) == key.tail ? UINTPTR_MAX : 0;
    const auto vacant = std::bit_cast<uintptr_t>(&kVacant);
    return *std::bit_cast<const WordEntry*>(vacant ^
                                            ((vacant ^ std::bit_cast<uintptr_t>(&entry)) & mask));
  }
  void prefetch_overflow(const WordKey& key) const {
    readable(home(key), key).prefetch_overflow(overflow_.data());
  }

  // A word that is being written reads as absent.
  std::optional<std::span<const TokenId>> find(std::string_view word, const WordKey& key) const;
  // Inserts none and returns false if it is full.
  bool insert(std::span<const NewWord> words);

  void add_to(CacheStats& stats) const;

 private:
  static constexpr WordEntry kVacant{};

  // The tail is written last.
  static uint64_t tail_of(const WordEntry& entry) {
    return __atomic_load_n(&entry.key.tail, __ATOMIC_ACQUIRE);
  }

  // False if the key is there already.
  bool publish(const WordEntry& entry);

  ZeroedPages table_pages_;
  ZeroedPages overflow_pages_;
  std::span<WordEntry> entries_;
  std::span<TokenId> overflow_;

  // Apart from the above, which all threads keep reading.
  alignas(128) std::atomic<size_t> used_entries_ = 0;
  std::atomic<size_t> used_overflow_ = 0;
  PagesAhead overflow_ahead_;
};

}  // namespace hotops::tokenizer
