// Applies BPE's merges to words' symbols: the adjacent pair of lowest rank merges first, and the
// leftmost among equals.
#pragma once

#include <span>

#include "core/tokenizer/buffer.h"
#include "core/tokenizer/models/merge_ranks.h"

namespace hotops::tokenizer {

class Merger {
 public:
  explicit Merger(std::vector<Merge> merges);

  const std::vector<Merge>& merges() const { return merges_; }
  const MergeRanks& ranks() const { return rank_of_; }
  const std::vector<TokenId>& merged_by_rank() const { return merged_by_rank_; }

  MergeRanks::Rank rank_of(TokenId left, TokenId right) const { return rank_of_(left, right); }

  // Merges in place. The first word starts at ids[begin], and word i ends at ids[ends[i]]. A merged
  // token takes the position of its first symbol, and its other positions become kNoToken.
  void merge(TokenId* ids, size_t begin, std::span<const size_t> ends,
             Buffer<uint64_t>& workspace) const;

  // Like merge(), but also removes the kNoToken gaps and updates `ends`.
  void merge_and_compact(Buffer<TokenId>& ids, size_t begin, std::span<size_t> ends,
                         Buffer<uint64_t>& workspace) const;

 private:
  class Group;

  void merge_by_heap(TokenId* ids, size_t count, Buffer<uint64_t>& workspace) const;

  MergeRanks rank_of_;
  std::vector<Merge> merges_;
  std::vector<TokenId> merged_by_rank_;
};

}  // namespace hotops::tokenizer
