#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "core/common/huge_pages.h"
#include "core/common/portability.h"
#include "core/tokenizer/vocabulary/vocabulary.h"

namespace hotops::tokenizer {

struct Merge {
  TokenId left;
  TokenId right;
  TokenId merged;
};

// Maps a pair of tokens to the rank of its merge. Whether a pair merges is unpredictable, so this
// is a perfect hash table, whose lookups need no branch: a pair's bucket holds a salt, and hashing
// the pair with that salt gives its slot.
class MergeRanks {
 public:
  using Rank = uint32_t;
  // A slot packs two ids and a rank into 64 bits.
  static constexpr int kIdBits = 21;
  static constexpr int kRankBits = 22;
  static constexpr Rank kNoMerge = (1 << kRankBits) - 1;
  static constexpr TokenId kNeverMerges = (1 << kIdBits) - 1;  // kNoToken, masked to kIdBits.

  struct Query {
    uint64_t key;
    size_t place;  // The bucket's index after prepare(), and the slot's in look_up().
  };

  // The table without ownership of its arrays. A GPU gets one that points to copies of them.
  struct View {
    uint64_t multiplier = 0x9E3779B97F4A7C15;
    uint64_t slot_count = 0;
    uint64_t bucket_count = 0;
    const uint64_t* slots = nullptr;
    const uint16_t* salts = nullptr;  // One for each bucket.

    HOTOPS_HOST_DEVICE Rank operator()(TokenId left, TokenId right) const {
      const uint64_t key = key_of(left, right);
      return rank_in(slot_of(key, salts[bucket_of(key)]), key);
    }

    HOTOPS_HOST_DEVICE uint64_t hash(uint64_t key) const { return (key >> kRankBits) * multiplier; }
    HOTOPS_HOST_DEVICE size_t bucket_of(uint64_t key) const {
      return (hash(key) >> 32) * bucket_count >> 32;
    }
    HOTOPS_HOST_DEVICE size_t slot_of(uint64_t key, uint64_t salt) const {
      return ((hash(key) ^ salt << 16) * 0xD6E8FEB86659FD93 >> 32) * slot_count >> 32;
    }
    // The XOR clears the key bits if the slot holds this pair, which leaves the rank.
    HOTOPS_HOST_DEVICE Rank rank_in(size_t slot, uint64_t key) const {
      return static_cast<Rank>(std::min(slots[slot] ^ key, uint64_t{kNoMerge}));
    }
  };

  // `merges` is in rank order, and a repeated pair gets its last rank. Throws if there are too
  // many.
  explicit MergeRanks(const std::vector<Merge>& merges);
  MergeRanks(const MergeRanks&) = delete;
  MergeRanks& operator=(const MergeRanks&) = delete;

  const View& view() const { return view_; }

  Rank operator()(TokenId left, TokenId right) const { return view_(left, right); }

  // Batched lookup: prepare() each pair, then look_up() all. Each pass prefetches for the next.
  Query prepare(TokenId left, TokenId right) const {
    const uint64_t key = key_of(left, right);
    const size_t bucket = view_.bucket_of(key);
    __builtin_prefetch(&view_.salts[bucket]);
    return {key, bucket};
  }

  template <class OnRank>
  void look_up(std::span<Query> queries, const OnRank& on_rank) const {
    for (Query& query : queries) {
      query.place = view_.slot_of(query.key, view_.salts[query.place]);
      __builtin_prefetch(&view_.slots[query.place]);
    }
    for (size_t i = 0; i < queries.size(); ++i) {
      on_rank(i, view_.rank_in(queries[i].place, queries[i].key));
    }
  }

 private:
  HOTOPS_HOST_DEVICE static uint64_t key_of(TokenId left, TokenId right) {
    return static_cast<uint64_t>(left) << (kIdBits + kRankBits) |
           static_cast<uint64_t>(right & kNeverMerges) << kRankBits;
  }
  bool try_to_build(const std::vector<Merge>& merges);
  bool try_to_place(std::span<const uint64_t> bucket, uint16_t salt);

  View view_;
  std::vector<uint64_t, HugePageAllocator<uint64_t>> slots_;
  std::vector<uint16_t> salts_;
};

}  // namespace hotops::tokenizer
