#include "core/tokenizer/cache/shared_word_table.h"

#include <utility>

namespace hotops::tokenizer {
namespace {

// The tail of an entry that is being written. No key has it, as its length would be 0.
constexpr uint64_t kClaimed = 1;
constexpr size_t kChunkEntries = 1024;

void prefetch_to_write(const WordEntry& entry) {
#ifdef __x86_64__
  // __builtin_prefetch emits prefetchw only with a -m flag, although every x86-64 CPU accepts it.
  asm("prefetchw %0" ::"m"(entry));
#else
  __builtin_prefetch(&entry, 1);
#endif
}

}  // namespace

SharedWordTable::SharedWordTable(size_t budget_bytes,
                                 std::shared_ptr<const SharedWordTable> smaller)
    : table_pages_(entries_within(budget_bytes) * sizeof(WordEntry)),
      overflow_pages_(overflow_within(budget_bytes) * sizeof(TokenId)),
      entries_(table_pages_.as<WordEntry>()),
      overflow_(overflow_pages_.as<TokenId>()),
      smaller_(std::move(smaller)),
      chunks_to_migrate_(smaller_ ? ceil_div(smaller_->entries_.size(), kChunkEntries) : 0),
      overflow_ahead_(std::as_writable_bytes(overflow_)) {}

void SharedWordTable::attach() {
  overflow_ahead_.prepare(0, 1);
  table_pages_.populate_together();
  while (claimed_chunks_ < chunks_to_migrate_) {
    const size_t chunk = claimed_chunks_++;
    if (chunk >= chunks_to_migrate_) return;
    const auto rest = smaller_->entries().subspan(chunk * kChunkEntries);
    migrate(rest.first(std::min(rest.size(), kChunkEntries)), smaller_->overflow_.data());
    if (++migrated_chunks_ == chunks_to_migrate_) smaller_.reset();
  }
}

void SharedWordTable::migrate(std::span<const WordEntry> entries, const TokenId* overflow) {
  std::array<CachedWord, 64> words;
  size_t count = 0;
  for (const WordEntry& entry : entries) {
    const uint64_t tail = tail_of(entry);
    if (tail > kClaimed) words[count++] = entry.word({entry.key.head, tail}, overflow);
    if (count == words.size()) insert({words.data(), std::exchange(count, 0)});
  }
  insert({words.data(), count});
}

std::optional<std::span<const TokenId>> SharedWordTable::find(std::string_view word,
                                                              const WordKey& key) const {
  for (size_t i = key.hash();; ++i) {
    const WordEntry& entry = entries_[i & (entries_.size() - 1)];
    const uint64_t tail = tail_of(entry);
    if (tail == key.tail && entry.key.head == key.head) {
      return entry.word(key, overflow_.data()).ids_if(word);
    }
    if (tail == 0) {
      prefetch_to_write(entry);
      return std::nullopt;
    }
  }
}

bool SharedWordTable::insert(std::span<const CachedWord> words) {
  size_t overflow = 0;
  for (const CachedWord& word : words) overflow += word.is_too_long() ? 0 : word.overflow_size();
  // Reserve the entries first, so that half of the table stays empty and every probe terminates.
  if (used_entries_.fetch_add(words.size()) + words.size() > entries_.size() / 2) return false;
  const size_t first = used_overflow_.fetch_add(overflow);
  if (first + overflow > overflow_.size()) return false;

  // Write the overflow data in a separate pass: each compare-and-swap waits for all earlier stores.
  size_t index = first;
  for (const CachedWord& word : words) {
    if (word.is_too_long()) continue;
    word.write_overflow(overflow_.data() + index);
    index += word.overflow_size();
  }
  index = first;
  size_t left_out = words.size();
  for (const CachedWord& word : words) {
    if (word.is_too_long()) continue;
    left_out -= publish(word.entry(index)) ? 1 : 0;
    index += word.overflow_size();
  }
  if (left_out > 0) used_entries_ -= left_out;
  const size_t filled = index * sizeof(TokenId);
  overflow_ahead_.prepare(filled, filled + kHugePageBytes / 2);
  return true;
}

bool SharedWordTable::publish(const WordEntry& entry) {
  for (size_t i = entry.key.hash();; ++i) {
    WordEntry& place = entries_[i & (entries_.size() - 1)];
    const std::atomic_ref place_tail(place.key.tail);
    uint64_t tail = tail_of(place);
    if (tail == 0 && place_tail.compare_exchange_strong(tail, kClaimed)) {
      place.key.head = entry.key.head;
      place.ids = entry.ids;
      place.count = entry.count;
      place_tail.store(entry.key.tail, std::memory_order_release);
      return true;
    }
    if (tail == entry.key.tail && place.key.head == entry.key.head) return false;
  }
}

void SharedWordTable::add_to(CacheStats& stats) const {
  // An insertion that fails leaves the counts too high.
  stats.entries += std::min<size_t>(used_entries_, entries_.size() / 2);
  stats.bytes += entries_.size_bytes();
  stats.bytes += std::min<size_t>(used_overflow_, overflow_.size()) * sizeof(TokenId);
}

}  // namespace hotops::tokenizer
