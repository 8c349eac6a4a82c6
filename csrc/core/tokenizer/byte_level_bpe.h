#pragma once

#include <array>
#include <limits>
#include <vector>

#include "core/tokenizer/stages.h"

namespace hotops::tokenizer {

struct Merge {
  TokenId left;
  TokenId right;
  TokenId merged;
};

// Byte-pair encoding that starts from a word's bytes: the adjacent pair of lowest rank merges
// first, and the leftmost among equals.
class ByteLevelBpe final : public Model {
 public:
  // `merges` is in order of rank. Throws if a byte that UTF-8 uses has no token.
  ByteLevelBpe(const Vocabulary& vocabulary, const std::vector<Merge>& merges);

  void subdivide(std::string_view segment, WordStarts starts) const override;
  TokenId* encode(std::string_view word, Buffer<uint64_t>& workspace, TokenId* out) const override;

 private:
  using Rank = uint32_t;
  static constexpr Rank kNoMerge = std::numeric_limits<Rank>::max();

  struct Slot {
    TokenId left = 0;
    TokenId right = 0;
    Rank rank = kNoMerge;
  };

  size_t slot_of(TokenId left, TokenId right) const;
  Rank rank_of(TokenId left, TokenId right) const { return slots_[slot_of(left, right)].rank; }
  TokenId* merge_by_scanning(std::string_view word, TokenId* ids) const;
  TokenId* merge_by_heap(size_t count, Buffer<uint64_t>& workspace, TokenId* ids) const;

  std::array<TokenId, 256> byte_ids_{};
  std::vector<TokenId> merged_ids_;  // By rank.
  std::vector<Slot> slots_;          // An open-addressed table of the merges.
  int hash_shift_;
  // By pair of adjacent bytes: the rank of their own merge, and whether no merge at all joins them.
  std::vector<Rank> byte_pair_ranks_;
  std::vector<uint8_t> never_joined_;
};

}  // namespace hotops::tokenizer
