#include "core/tokenizer/shared_words.h"

namespace hotops::tokenizer {
namespace {

// The tail of an entry that is being written. No key has it, as its length would be 0.
constexpr uint64_t kClaimed = 1;

void prefetch_to_write(const WordEntry& entry) {
#ifdef __x86_64__
  // The builtin gives this instruction only under a flag, though any x86-64 processor takes it.
  asm("prefetchw %0" ::"m"(entry));
#else
  __builtin_prefetch(&entry, 1);
#endif
}

bool is_cached(const NewWord& word) { return word.text.size() <= NewWord::kLongestCached; }

}  // namespace

SharedWords::SharedWords(size_t budget_bytes)
    : table_pages_(entries_within(budget_bytes) * sizeof(WordEntry)),
      overflow_pages_(overflow_within(budget_bytes) * sizeof(TokenId)),
      entries_(table_pages_.as<WordEntry>()),
      overflow_(overflow_pages_.as<TokenId>()),
      overflow_ahead_(std::as_writable_bytes(overflow_)) {}

void SharedWords::join() {
  overflow_ahead_.prepare(0, 1);
  table_pages_.populate_together();
}

std::optional<std::span<const TokenId>> SharedWords::find(std::string_view word,
                                                          const WordKey& key) const {
  for (size_t i = key.hash();; ++i) {
    const WordEntry& entry = entries_[i & (entries_.size() - 1)];
    const uint64_t tail = tail_of(entry);
    if (tail == key.tail && entry.key.head == key.head) return entry.ids_of(word, overflow_.data());
    if (tail == 0) {
      prefetch_to_write(entry);
      return std::nullopt;
    }
  }
}

bool SharedWords::insert(std::span<const NewWord> words) {
  size_t overflow = 0;
  for (const NewWord& word : words) overflow += is_cached(word) ? word.overflow_size() : 0;
  // Room is set aside first, so that half of the entries always stay vacant and end any search.
  if (used_entries_.fetch_add(words.size()) + words.size() > entries_.size() / 2) return false;
  const size_t first = used_overflow_.fetch_add(overflow);
  if (first + overflow > overflow_.size()) return false;

  // In a pass of its own, as each claim of an entry waits for all earlier writes.
  size_t index = first;
  for (const NewWord& word : words) {
    if (!is_cached(word)) continue;
    word.write_overflow(overflow_.data() + index);
    index += word.overflow_size();
  }
  index = first;
  size_t left_out = words.size();
  for (const NewWord& word : words) {
    if (!is_cached(word)) continue;
    left_out -= publish(word.entry(index)) ? 1 : 0;
    index += word.overflow_size();
  }
  if (left_out > 0) used_entries_ -= left_out;
  const size_t filled = index * sizeof(TokenId);
  overflow_ahead_.prepare(filled, filled + kHugePageBytes / 2);
  return true;
}

bool SharedWords::publish(const WordEntry& entry) {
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

void SharedWords::add_to(CacheStats& stats) const {
  stats.entries += used_entries_;
  stats.bytes += entries_.size_bytes() + used_overflow_ * sizeof(TokenId);
}

}  // namespace hotops::tokenizer
