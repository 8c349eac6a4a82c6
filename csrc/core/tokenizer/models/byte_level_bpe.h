#pragma once

#include <array>
#include <vector>

#include "core/tokenizer/models/merge_ranks.h"
#include "core/tokenizer/stages.h"

namespace hotops::tokenizer {

// Byte-pair encoding that starts from a word's bytes: the adjacent pair of lowest rank merges
// first, and the leftmost among equals.
class ByteLevelBpe final : public Model {
 public:
  // `merges` is in order of rank. Throws if a byte that UTF-8 uses has no token.
  ByteLevelBpe(const Vocabulary& vocabulary, const std::vector<Merge>& merges);

  void subdivide(std::string_view segment, WordStarts starts) const override;
  TokenId* encode(std::string_view word, Buffer<uint64_t>& workspace, TokenId* out) const override;

 private:
  using Rank = MergeRanks::Rank;

  TokenId* merge_by_scanning(std::string_view word, TokenId* out) const;
  TokenId* merge_by_heap(size_t count, Buffer<uint64_t>& workspace, TokenId* ids) const;

  std::array<TokenId, 256> byte_ids_{};
  std::vector<TokenId> merged_ids_;  // By rank.
  MergeRanks rank_of_;
  // By pair of adjacent bytes: the rank of their own merge, and whether subdivide() cuts there.
  std::vector<Rank> byte_pair_ranks_;
  std::vector<uint8_t> cuts_;
};

}  // namespace hotops::tokenizer
