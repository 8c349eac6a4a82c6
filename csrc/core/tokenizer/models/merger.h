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

  MergeRanks::Rank rank_of(TokenId left, TokenId right) const { return rank_of_(left, right); }

  // Word i is the symbols of `ids` up to ends[i], and the first starts at `begin`. A token stays at
  // the position of its first symbol, and leaves kNoToken at the others.
  void merge(TokenId* ids, size_t begin, std::span<const size_t> ends,
             Buffer<uint64_t>& workspace) const;

  // Also closes the gaps, and corrects `ends`.
  void merge_and_pack(Buffer<TokenId>& ids, size_t begin, std::span<size_t> ends,
                      Buffer<uint64_t>& workspace) const;

 private:
  class Group;

  void merge_by_heap(TokenId* ids, size_t count, Buffer<uint64_t>& workspace) const;

  MergeRanks rank_of_;
  std::vector<Merge> merges_;
  std::vector<TokenId> merged_by_rank_;
};

}  // namespace hotops::tokenizer
