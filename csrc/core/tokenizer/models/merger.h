// Applies BPE's merges to a word's symbols: the adjacent pair of lowest rank merges first, and the
// leftmost among equals. A token stays at the position of its first symbol, in a linked list.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "core/tokenizer/buffer.h"
#include "core/tokenizer/models/merge_ranks.h"

namespace hotops::tokenizer {

class Merger {
 public:
  using Rank = MergeRanks::Rank;
  static constexpr Rank kNoMerge = MergeRanks::kNoMerge;
  // Scanning is quadratic, but beats a heap on up to this many symbols.
  static constexpr size_t kMostScanned = 48;

  explicit Merger(std::vector<Merge> merges) : rank_of(merges), merges_(std::move(merges)) {}

  const std::vector<Merge>& merges() const { return merges_; }

  // Merges in place, and returns the new end. first_rank(i) is the rank of symbols i and i + 1.
  template <class FirstRank>
  TokenId* merge(TokenId* symbols, size_t count, Buffer<uint64_t>& workspace,
                 const FirstRank& first_rank) const {
    if (count <= 1) return symbols + count;
    if (count <= kMostScanned) return merge_by_scanning(symbols, count, first_rank);
    merge_by_heap(symbols, count, workspace);
    return std::remove(symbols, symbols + count, kNoToken);
  }

  // Leaves kNoToken where a symbol was absorbed.
  void merge_by_heap(TokenId* ids, size_t count, Buffer<uint64_t>& workspace) const;

  const MergeRanks rank_of;

 private:
  // Orders candidate merges by rank, then by position.
  static uint64_t candidate(Rank rank, size_t position) { return uint64_t{rank} << 32 | position; }

  // The list is the set bits of one integer, with a token that never merges at either end.
  template <class FirstRank>
  TokenId* merge_by_scanning(TokenId* out, size_t count, const FirstRank& first_rank) const {
    std::array<TokenId, kMostScanned + 2> ids;
    std::array<uint64_t, kMostScanned + 1> candidates;
    ids[0] = ids[count + 1] = MergeRanks::kNeverMerges;
    for (size_t i = 1; i < count; ++i) {
      ids[i] = out[i - 1];
      candidates[i] = candidate(first_rank(i - 1), i);
    }
    ids[count] = out[count - 1];

    uint64_t alive = (uint64_t{4} << count) - 1;
    const auto after = [&](size_t i) { return i + 1 + std::countr_zero(alive >> (i + 1)); };
    const auto scan = [&] {
      uint64_t best = candidate(kNoMerge, 0);
      for (size_t i = 1; i < count; ++i) best = std::min(best, candidates[i]);
      return best;
    };
    for (uint64_t best = scan(); best >> 32 != kNoMerge;) {
      const size_t at = static_cast<uint32_t>(best);
      const size_t absorbed = after(at);
      const size_t previous = std::bit_width(alive & ((uint64_t{1} << at) - 1)) - 1;
      alive ^= uint64_t{1} << absorbed;
      ids[at] = merges_[best >> 32].merged;
      // The scan leaves the two new pairs out, so it runs while their lookups wait for memory.
      const uint64_t leftward = candidate(rank_of(ids[previous], ids[at]), previous);
      const uint64_t rightward = candidate(rank_of(ids[at], ids[after(at)]), at);
      candidates[previous] = candidates[at] = candidates[absorbed] = candidate(kNoMerge, 0);
      best = std::min({scan(), leftward, rightward});
      candidates[previous] = leftward;
      candidates[at] = rightward;
    }
    for (size_t i = 1; i <= count; i = after(i)) *out++ = ids[i];
    return out;
  }

  std::vector<Merge> merges_;
};

}  // namespace hotops::tokenizer
