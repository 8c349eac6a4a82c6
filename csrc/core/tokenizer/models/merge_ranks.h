#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/common/huge_pages.h"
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

  // `merges` is in rank order, and a repeated pair gets its last rank. Throws if there are too
  // many.
  explicit MergeRanks(const std::vector<Merge>& merges);

  Rank operator()(TokenId left, TokenId right) const {
    const uint64_t key = key_of(left, right);
    return rank_in(slot_of(key, salts_[bucket_of(key)]), key);
  }

  // Batched lookup: prepare() each pair, then look_up() all. Each pass prefetches for the next.
  Query prepare(TokenId left, TokenId right) const {
    const uint64_t key = key_of(left, right);
    const size_t bucket = bucket_of(key);
    __builtin_prefetch(&salts_[bucket]);
    return {key, bucket};
  }

  template <class OnRank>
  void look_up(std::span<Query> queries, const OnRank& on_rank) const {
    for (Query& query : queries) {
      query.place = slot_of(query.key, salts_[query.place]);
      __builtin_prefetch(&slots_[query.place]);
    }
    for (size_t i = 0; i < queries.size(); ++i) {
      on_rank(i, rank_in(queries[i].place, queries[i].key));
    }
  }

 private:
  static uint64_t key_of(TokenId left, TokenId right) {
    return static_cast<uint64_t>(left) << (kIdBits + kRankBits) |
           static_cast<uint64_t>(right & kNeverMerges) << kRankBits;
  }
  uint64_t hash(uint64_t key) const { return (key >> kRankBits) * multiplier_; }
  size_t bucket_of(uint64_t key) const { return (hash(key) >> 32) * bucket_count_ >> 32; }
  size_t slot_of(uint64_t key, uint64_t salt) const {
    return ((hash(key) ^ salt << 16) * 0xD6E8FEB86659FD93 >> 32) * slot_count_ >> 32;
  }
  // The XOR clears the key bits if the slot holds this pair, which leaves the rank.
  Rank rank_in(size_t slot, uint64_t key) const {
    return static_cast<Rank>(std::min<uint64_t>(slots_[slot] ^ key, kNoMerge));
  }
  bool try_to_build(const std::vector<Merge>& merges);
  bool try_to_place(std::span<const uint64_t> bucket, uint16_t salt);

  uint64_t multiplier_ = 0x9E3779B97F4A7C15;
  uint64_t slot_count_;
  uint64_t bucket_count_;
  std::vector<uint64_t, HugePageAllocator<uint64_t>> slots_;
  std::vector<uint16_t> salts_;
};

}  // namespace hotops::tokenizer
