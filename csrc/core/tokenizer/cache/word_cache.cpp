#include "core/tokenizer/cache/word_cache.h"

#include <algorithm>

namespace hotops::tokenizer {
namespace {

constexpr size_t kFirstEntries = 1 << 12;

}  // namespace

WordCache::WordCache(size_t budget_bytes)
    : max_entries_(entries_within(budget_bytes)),
      max_overflow_(overflow_within(budget_bytes)),
      entries_(std::min(max_entries_, kFirstEntries)) {}

void WordCache::add_to(CacheStats& stats) const {
  stats.entries += used_entries_;
  stats.bytes += entries_.capacity() * sizeof(WordEntry) + overflow_.capacity() * sizeof(TokenId);
}

std::optional<std::span<const TokenId>> WordCache::find(std::string_view word, const WordKey& key) {
  WordEntry& place = slot_for(key);
  if (!place.is_used()) return std::nullopt;
  // Move it to its home slot, so that the more frequent of two colliding words takes the fast path.
  WordEntry& entry = entries_[key.hash() & (entries_.size() - 1)];
  if (&place != &entry) std::swap(place, entry);
  return entry.word(key, overflow_.data()).ids_if(word);
}

void WordCache::insert(std::span<const CachedWord> words) {
  for (const CachedWord& word : words) insert(word);
}

void WordCache::insert(const CachedWord& word) {
  const size_t overflow = word.overflow_size();
  if (max_entries_ == 1 || word.is_too_long() || overflow > max_overflow_) return;
  // Keep the load factor low while the table can grow, so that most words are in their home slot.
  if (used_entries_ >= entries_.size() * 3 / 8) grow_to(2 * entries_.size());
  if (used_entries_ >= entries_.size() / 2 || overflow_.size() + overflow > max_overflow_) clear();
  WordEntry& place = slot_for(word.key);
  if (place.is_used()) return;

  const size_t index = overflow_.size();
  if (index + overflow > overflow_.capacity()) {
    overflow_.reserve(std::min(4 * (index + overflow), max_overflow_));
  }
  word.write_overflow(overflow_.data() + index);
  overflow_.commit(overflow_.data() + index + overflow);
  place = word.entry(index);
  ++used_entries_;
}

WordEntry& WordCache::slot_for(const WordKey& key) {
  const size_t mask = entries_.size() - 1;
  size_t i = key.hash();
  while (entries_[i & mask].is_used() && entries_[i & mask].key.difference(key) != 0) ++i;
  return entries_[i & mask];
}

void WordCache::reserve(size_t bytes) { grow_to(std::bit_floor(bytes / sizeof(WordEntry))); }

void WordCache::grow_to(size_t entries) {
  entries = std::min(entries, max_entries_);
  if (entries <= entries_.size()) return;
  Table old(entries);
  old.swap(entries_);
  for (const WordEntry& entry : old) {
    if (entry.is_used()) slot_for(entry.key) = entry;
  }
}

void WordCache::clear() {
  std::fill(entries_.begin(), entries_.end(), WordEntry{});
  overflow_.clear();
  used_entries_ = 0;
}

}  // namespace hotops::tokenizer
