#pragma once

#include <cstdint>
#include <vector>

#include "core/tokenizer/vocabulary.h"

namespace hotops::tokenizer {

struct Merge {
  TokenId left;
  TokenId right;
  TokenId merged;
};

// The rank of each pair of tokens that merges. Whether a pair does is unpredictable, so this is a
// perfect hash, which answers without a branch: a pair's bucket holds the salt that finds its slot.
class MergeRanks {
 public:
  using Rank = uint32_t;
  // A slot packs two ids and a rank into 64 bits.
  static constexpr int kIdBits = 21;
  static constexpr int kRankBits = 22;
  static constexpr Rank kNoMerge = (1 << kRankBits) - 1;
  static constexpr TokenId kNeverMerges = (1 << kIdBits) - 1;

  // `merges` is in order of rank; a repeated pair takes its last. Throws past the limits above.
  explicit MergeRanks(const std::vector<Merge>& merges);

  Rank operator()(TokenId left, TokenId right) const {
    const uint64_t key = key_of(left, right);
    // The bits above the rank cancel if the slot is this pair's.
    const uint64_t found = slots_[slot_of(key, salts_[bucket_of(key)])] ^ key;
    return found < kNoMerge ? static_cast<Rank>(found) : kNoMerge;
  }

 private:
  static uint64_t key_of(TokenId left, TokenId right) {
    return (static_cast<uint64_t>(left) << kIdBits | static_cast<uint64_t>(right)) << kRankBits;
  }
  static uint64_t hash(uint64_t key) { return (key >> kRankBits) * 0x9E3779B97F4A7C15; }
  size_t bucket_of(uint64_t key) const { return hash(key) >> shift_ >> 2; }
  size_t slot_of(uint64_t key, uint64_t salt) const {
    return (hash(key) ^ salt << 16) * 0xD6E8FEB86659FD93 >> shift_;
  }
  bool try_to_place(const std::vector<uint64_t>& bucket, uint16_t salt);

  std::vector<uint64_t> slots_;
  std::vector<uint16_t> salts_;
  int shift_;
};

}  // namespace hotops::tokenizer
