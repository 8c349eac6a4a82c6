#pragma once

#include <array>
#include <span>
#include <string_view>
#include <vector>

#include "core/common/huge_pages.h"
#include "core/tokenizer/cache_stats.h"
#include "core/tokenizer/splitters/splitter.h"
#include "core/tokenizer/vocabulary.h"

namespace hotops::tokenizer {

// Remembers the ids of words, for one thread. It is a flat table that grows up to half of its
// budget, with the other half for what doesn't fit in an entry. When either is full, it is emptied.
class WordCache {
 public:
  // A budget too small for one entry, such as 0, turns the cache off.
  explicit WordCache(size_t budget_bytes);

  // Appends the ids of the segment's words. `on_miss` appends those of one that it doesn't know.
  // `starts` also has the bit after the segment's last byte set.
  void encode(std::string_view segment, WordStarts starts, Buffer<TokenId>& ids,
              FunctionRef<void(std::string_view word)> on_miss);

  void add_to(CacheStats& stats) const;

 private:
  // A short word's bytes, with its length in the last one. For a longer word, its hash and length.
  struct Key {
    uint64_t head;
    uint64_t tail;

    bool operator==(const Key& other) const {
      return ((head ^ other.head) | (tail ^ other.tail)) == 0;
    }
  };

  // If the ids aren't inline, ids[0] is their index in overflow_; a long word's bytes follow them.
  struct alignas(32) Entry {
    Key key;
    std::array<TokenId, 3> ids;
    uint32_t count;

    bool is_used() const { return key.tail != 0; }
  };

  using Table = std::vector<Entry, HugePageAllocator<Entry>>;

  struct Lookup {
    Key key;
    uint64_t hash;
  };

  struct Job;

  static Lookup short_lookup(const char* bytes, size_t length);
  void encode_inline(const Job& job);
  void encode_with_avx2(const Job& job);
  void encode_word(std::string_view word, Lookup lookup, const Job& job);
  void insert(std::string_view word, const Lookup& lookup, std::span<const TokenId> ids);
  Entry& vacancy(uint64_t hash);
  void grow();
  void clear();

  size_t max_entries_;
  size_t max_overflow_;
  size_t used_entries_ = 0;
  size_t words_ = 0;
  size_t misses_ = 0;
  Table entries_;
  std::vector<TokenId> overflow_;
};

}  // namespace hotops::tokenizer
