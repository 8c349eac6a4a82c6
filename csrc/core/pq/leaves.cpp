#include <numeric>

#include "core/pq/search.h"
#include "core/pq/spatial_order.h"

namespace hotops::pq {

LeafLayout lay_out_leaves(const Codewords& codewords, const Codes& centers, int threads) {
  constexpr int kCodewordsPerSector = 8;
  const int m = codewords.m;
  const int k = codewords.k;
  LeafLayout layout;

  std::vector<uint8_t> every_code(k);
  std::iota(every_code.begin(), every_code.end(), 0);
  std::vector<uint8_t> rank_of(static_cast<size_t>(m) * k);
  for (int subspace = 0; subspace < m; ++subspace) {
    const Codewords own{{1, k, codewords.width}, codewords.at(subspace, 0)};
    const auto order = spatial_order(own, {every_code.data(), k, 1}, kCodewordsPerSector, 1);
    for (int rank = 0; rank < k; ++rank) rank_of[subspace * k + order[rank]] = rank;
    layout.codeword_order.insert(layout.codeword_order.end(), order.begin(), order.end());
  }

  layout.labels = spatial_order(codewords, centers, kFanOut, threads);
  const int64_t slots = ceil_div<int64_t>(centers.count, kSlotMultiple) * kSlotMultiple;
  layout.labels.resize(slots, int32_t{layout.labels.back()});

  const int words = Leaves::words(m);
  layout.ranks.resize(slots * words);
  for (int64_t slot = 0; slot < slots; ++slot) {
    const uint8_t* center = centers[layout.labels[slot]];
    uint32_t* ranks = layout.ranks.data() + slot / kFanOut * words * kFanOut + slot % kFanOut;
    for (int subspace = 0; subspace < m; ++subspace) {
      const uint32_t rank = rank_of[subspace * k + center[subspace]];
      ranks[subspace / 4 * kFanOut] |= rank << (subspace % 4 * 8);
    }
  }
  return layout;
}

}  // namespace hotops::pq
