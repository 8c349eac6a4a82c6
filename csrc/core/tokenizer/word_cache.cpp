#include "core/tokenizer/word_cache.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>

#include "core/common/portability.h"

namespace hotops::tokenizer {
namespace {

constexpr size_t kFirstEntries = 1 << 12;
constexpr uint64_t kLongWordTag = uint64_t{0x80} << 56;

bool overflows(const WordCache::Entry& entry) {
  return entry.key.tail >= kLongWordTag || entry.count > WordCache::kInlineIds;
}

}  // namespace

WordCache::Key WordCache::long_key(std::string_view word) {
  return {XXH3_64bits(word.data(), word.size()), kLongWordTag | word.size()};
}

WordCache::WordCache(size_t budget_bytes)
    : max_entries_(std::bit_floor(std::max<size_t>(budget_bytes / 2 / sizeof(Entry), 1))),
      max_overflow_(std::min<size_t>(budget_bytes / 2 / sizeof(TokenId), INT32_MAX)),
      entries_(std::min(max_entries_, kFirstEntries)) {}

void WordCache::add_to(CacheStats& stats) const {
  stats.entries += used_entries_;
  stats.bytes += entries_.capacity() * sizeof(Entry) + overflow_.capacity() * sizeof(TokenId);
}

void WordCache::prefetch_overflow(const Key& key) const {
  const Entry& entry = home(key);
  __builtin_prefetch(overflow_.data() + entry.ids[0] * static_cast<size_t>(overflows(entry)));
}

std::optional<std::span<const TokenId>> WordCache::find(std::string_view word, const Key& key) {
  Entry& place = place_of(key);
  if (!place.is_used()) return std::nullopt;
  // Moving it to the front lets the commoner of two colliding words hit at the first try.
  Entry& entry = entries_[key.hash() & (entries_.size() - 1)];
  if (&place != &entry) std::swap(place, entry);
  const TokenId* ids = overflows(entry) ? overflow_.data() + entry.ids[0] : entry.ids.data();
  if (word.size() >= kKeyBytes && std::memcmp(ids + entry.count, word.data(), word.size()) != 0) {
    return std::nullopt;
  }
  return std::span(ids, entry.count);
}

void WordCache::insert(std::string_view word, const Key& key, std::span<const TokenId> ids) {
  Entry entry{key, {}, static_cast<uint32_t>(ids.size())};
  const size_t word_bytes = word.size() >= kKeyBytes ? word.size() : 0;
  const size_t overflow = overflows(entry) ? ids.size() + ceil_div(word_bytes, sizeof(TokenId)) : 0;
  if (max_entries_ == 1 || word.size() > kLongestWord || overflow > max_overflow_) return;
  // While it may grow, the table stays sparse, so that few words miss their first entry.
  if (used_entries_ >= entries_.size() * 3 / 8) grow_to(2 * entries_.size());
  if (used_entries_ >= entries_.size() / 2 || overflow_.size() + overflow > max_overflow_) clear();
  Entry& place = place_of(key);
  if (place.is_used()) return;

  if (overflow == 0) {
    for (size_t i = 0; i < kInlineIds && !ids.empty(); ++i) {
      entry.ids[i] = ids[std::min(i, ids.size() - 1)];
    }
  } else {
    const size_t index = overflow_.size();
    if (index + overflow > overflow_.capacity()) {
      overflow_.reserve(std::min(4 * (index + overflow), max_overflow_));
    }
    TokenId* out = overflow_.make_room(overflow);
    overflow_.commit(out + overflow);
    for (const TokenId id : ids) *out++ = id;
    if (word_bytes > 0) std::memcpy(out, word.data(), word_bytes);
    entry.ids[0] = static_cast<TokenId>(index);
  }
  place = entry;
  ++used_entries_;
}

WordCache::Entry& WordCache::place_of(const Key& key) {
  const size_t mask = entries_.size() - 1;
  size_t i = key.hash();
  while (entries_[i & mask].is_used() && entries_[i & mask].key.difference(key) != 0) ++i;
  return entries_[i & mask];
}

void WordCache::reserve(size_t bytes) { grow_to(std::bit_floor(bytes / sizeof(Entry))); }

void WordCache::grow_to(size_t entries) {
  entries = std::min(entries, max_entries_);
  if (entries <= entries_.size()) return;
  Table old(entries);
  old.swap(entries_);
  for (const Entry& entry : old) {
    if (entry.is_used()) place_of(entry.key) = entry;
  }
}

void WordCache::clear() {
  std::fill(entries_.begin(), entries_.end(), Entry{});
  overflow_.clear();
  used_entries_ = 0;
}

}  // namespace hotops::tokenizer
