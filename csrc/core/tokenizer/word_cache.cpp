// The encoder's inner loop. Words go through it a batch at a time, in three passes with hardly a
// branch: list their ends, hash them and prefetch their entries, then copy the ids out.
#include "core/tokenizer/word_cache.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/common/portability.h"
#include "core/common/simd.h"

namespace hotops::tokenizer {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kKeyBytes = 16;
constexpr size_t kInlineIds = 3;
constexpr size_t kLongestCachedWord = 1024;
constexpr size_t kFirstEntries = 1 << 12;
constexpr size_t kBatchWords = 192;
constexpr uint64_t kLongWordTag = uint64_t{0xFF} << 56;

// By length: the bits of a key that are the word's. Too long a word keeps none, and matches
// nothing.
constexpr auto kKeyMasks = [] {
  std::array<std::array<uint64_t, 2>, kKeyBytes + 1> masks{};
  for (size_t length = 0; length < kKeyBytes; ++length) {
    for (size_t i = 0; i < length; ++i) masks[length][i / 8] |= uint64_t{0xFF} << i % 8 * 8;
  }
  return masks;
}();

// Lists the positions of the set bits. It writes them eight at a time, so that the loop's length is
// predictable, and leaves garbage after the end that it returns.
[[gnu::always_inline]] inline size_t* list_bits(uint64_t bits, size_t base, size_t* out) {
  size_t* end = out + std::popcount(bits);
  const auto write_eight = [&]() __attribute__((always_inline)) {
    for (int i = 0; i < 8; ++i) {
      // The top bit spares countr_zero its test for 0.
      *out++ = base + std::countr_zero(bits | uint64_t{1} << 63);
      bits &= bits - 1;
    }
  };
  write_eight();
  write_eight();
  while (out < end) write_eight();
  return end;
}

}  // namespace

struct WordCache::Job {
  std::string_view segment;
  WordStarts starts;
  Buffer<TokenId>& ids;
  FunctionRef<void(std::string_view)> on_miss;
};

WordCache::WordCache(size_t budget_bytes)
    : max_entries_(std::bit_floor(std::max<size_t>(budget_bytes / 2 / sizeof(Entry), 1))),
      max_overflow_(std::min<size_t>(budget_bytes / 2 / sizeof(TokenId), INT32_MAX)),
      entries_(std::min(max_entries_, kFirstEntries)) {}

void WordCache::add_to(CacheStats& stats) const {
  stats.words += words_;
  stats.misses += misses_;
  stats.entries += used_entries_;
  stats.bytes += entries_.capacity() * sizeof(Entry) + overflow_.capacity() * sizeof(TokenId);
}

// Reads kKeyBytes bytes, whatever the length.
[[gnu::always_inline]] inline WordCache::Lookup WordCache::short_lookup(const char* bytes,
                                                                        size_t length) {
  length = std::min(length, kKeyBytes);
  Key key{};
  std::memcpy(&key.head, bytes, 8);
  std::memcpy(&key.tail, bytes + 8, 8);
  key.head &= kKeyMasks[length][0];
  key.tail = (key.tail & kKeyMasks[length][1]) | length << 56;
  return {key, XXH3_64bits(&key, sizeof(key))};
}

[[gnu::always_inline]] inline void WordCache::encode_inline(const Job& job) {
  const char* text = job.segment.data();
  const size_t size = job.segment.size();
  // Word i of a batch is the bytes from edges[i] to edges[i + 1].
  std::array<size_t, kBatchWords + kBlockBytes + 1> edges;
  std::array<Lookup, kBatchWords + kBlockBytes> lookups;
  edges[0] = 0;
  job.starts[0] &= ~uint64_t{1};

  for (size_t block = 0; block < job.starts.size();) {
    size_t words = 0;
    for (; block < job.starts.size() && words < kBatchWords; ++block) {
      words = list_bits(job.starts[block], block * kBlockBytes, &edges[words + 1]) - &edges[1];
    }

    const Entry* entries = entries_.data();
    size_t mask = entries_.size() - 1;
    size_t readable = words;
    for (; readable > 0 && edges[readable - 1] + kKeyBytes > size; --readable) {
      const size_t begin = edges[readable - 1];
      std::array<char, kKeyBytes> padded{};
      std::memcpy(padded.data(), text + begin, size - begin);
      lookups[readable - 1] = short_lookup(padded.data(), edges[readable] - begin);
    }
    for (size_t i = 0; i < readable; ++i) {
      lookups[i] = short_lookup(text + edges[i], edges[i + 1] - edges[i]);
      __builtin_prefetch(&entries[lookups[i].hash & mask]);
    }

    words_ += words;
    const size_t room = words * kInlineIds + 1;
    TokenId* out = job.ids.make_room(room);
    for (size_t i = 0; i < words; ++i) {
      const Entry& entry = entries[lookups[i].hash & mask];
      if (entry.key == lookups[i].key && entry.count <= kInlineIds) [[likely]] {
        // One 16-byte copy, the count included; the next word overwrites the excess.
        std::memcpy(out, reinterpret_cast<const char*>(&entry) + sizeof(Key), 16);
        out += entry.count;
      } else {
        job.ids.commit(out);
        encode_word({text + edges[i], edges[i + 1] - edges[i]}, lookups[i], job);
        out = job.ids.make_room(room);
        entries = entries_.data();
        mask = entries_.size() - 1;
      }
    }
    job.ids.commit(out);
    edges[0] = edges[words];
  }
}

#ifdef __x86_64__
HOTOPS_AVX2 void WordCache::encode_with_avx2(const Job& job) { encode_inline(job); }
#endif

void WordCache::encode(std::string_view segment, WordStarts starts, Buffer<TokenId>& ids,
                       FunctionRef<void(std::string_view)> on_miss) {
  const Job job{segment, starts, ids, on_miss};
#ifdef __x86_64__
  if (use_avx2()) return encode_with_avx2(job);
#endif
  encode_inline(job);
}

void WordCache::encode_word(std::string_view word, Lookup lookup, const Job& job) {
  if (max_entries_ == 1 || word.size() > kLongestCachedWord) {
    ++misses_;
    return job.on_miss(word);
  }
  const bool is_long = word.size() >= kKeyBytes;
  if (is_long) {
    lookup.key = {XXH3_64bits(word.data(), word.size()), kLongWordTag | word.size()};
    lookup.hash = XXH3_64bits(&lookup.key, sizeof(Key));
  }

  const size_t mask = entries_.size() - 1;
  Entry& home = entries_[lookup.hash & mask];
  for (size_t i = lookup.hash & mask; entries_[i].is_used(); i = (i + 1) & mask) {
    if (entries_[i].key != lookup.key) continue;
    // Moving it to the front lets the commoner of two colliding words hit in the inner loop.
    std::swap(entries_[i], home);
    const TokenId* ids =
        is_long || home.count > kInlineIds ? &overflow_[home.ids[0]] : home.ids.data();
    if (is_long && std::memcmp(ids + home.count, word.data(), word.size()) != 0) break;
    return job.ids.append({ids, home.count});
  }

  ++misses_;
  const size_t first = job.ids.size();
  job.on_miss(word);
  insert(word, lookup, job.ids.items().subspan(first));
}

void WordCache::insert(std::string_view word, const Lookup& lookup, std::span<const TokenId> ids) {
  const bool is_long = word.size() >= kKeyBytes;
  const size_t overflow = is_long ? ids.size() + ceil_div(word.size(), sizeof(TokenId))
                          : ids.size() > kInlineIds ? ids.size()
                                                    : 0;
  if (overflow > max_overflow_) return;
  // While it may grow, the table stays sparse, so that few words miss their first entry.
  if (entries_.size() < max_entries_ && used_entries_ >= entries_.size() / 4) grow();
  if (used_entries_ >= entries_.size() / 2 || overflow_.size() + overflow > max_overflow_) clear();

  Entry entry{lookup.key, {}, static_cast<uint32_t>(ids.size())};
  if (overflow == 0) {
    std::copy(ids.begin(), ids.end(), entry.ids.begin());
  } else {
    const size_t index = overflow_.size();
    if (index + overflow > overflow_.capacity()) {
      overflow_.reserve(std::min(2 * (index + overflow), max_overflow_));
    }
    overflow_.resize(index + overflow);
    TokenId* ids_end = std::copy(ids.begin(), ids.end(), &overflow_[index]);
    if (is_long) std::memcpy(ids_end, word.data(), word.size());
    entry.ids[0] = static_cast<TokenId>(index);
  }
  vacancy(lookup.hash) = entry;
  ++used_entries_;
}

WordCache::Entry& WordCache::vacancy(uint64_t hash) {
  const size_t mask = entries_.size() - 1;
  while (entries_[hash & mask].is_used()) ++hash;
  return entries_[hash & mask];
}

void WordCache::grow() {
  Table old(std::min(4 * entries_.size(), max_entries_));
  old.swap(entries_);
  for (const Entry& entry : old) {
    if (entry.is_used()) vacancy(XXH3_64bits(&entry.key, sizeof(Key))) = entry;
  }
}

void WordCache::clear() {
  std::fill(entries_.begin(), entries_.end(), Entry{});
  overflow_.clear();
  used_entries_ = 0;
}

}  // namespace hotops::tokenizer
