#include "core/pq/duplicates.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/common/parallel_for.h"
#include "core/common/portability.h"

namespace hotops::pq {

void resolve_near_pairs(const NearPairs& pairs, const RowVerdicts& rows) {
  // All pairs that could remove a row come before those in which it is the earlier row.
  for (int64_t pair = 0; pair < pairs.count; ++pair) {
    const int64_t earlier = pairs.earlier[pair];
    const int64_t later = pairs.later[pair];
    // A removed row may still get an earlier representative.
    const int32_t open =
        rows.alive[later] | (earlier < rows.representatives[later] ? rows.main_mask : 0);
    const int32_t met = pairs.masks[pair] & rows.alive[earlier] & open;
    const int32_t waiting = met & rows.undecided[earlier];
    const int32_t removing = met & ~waiting;
    if ((removing & rows.main_mask) != 0) rows.representatives[later] = earlier;
    rows.alive[later] &= ~removing;
    rows.undecided[later] |= waiting;
    pairs.masks[pair] = waiting;
  }
}

void sort_visits(const ProbeLabels& probes, int64_t* visits, int64_t* ends, int threads) {
  constexpr int64_t kLabelsWorthAThread = 1 << 20;
  const int64_t grain = std::max(ceil_div<int64_t>(probes.rows, usable_threads(threads)),
                                 ceil_div(kLabelsWorthAThread, probes.probes));
  // For each part of the rows, first its count of each label and then where the next one goes.
  std::vector<int64_t> places(ceil_div(probes.rows, grain) * kProbeLabels);
  const auto for_each_visit = [&](const auto& visit) {
    parallel_for(probes.rows, grain, threads, [&](int64_t begin, int64_t end) {
      int64_t* own = &places[begin / grain * kProbeLabels];
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t probe = 0; probe < probes.probes; ++probe) {
          visit(own[probes.labels[row * probes.probes + probe]], row << kProbeBits | probe);
        }
      }
    });
  };
  for_each_visit([](int64_t& count, int64_t /*visit*/) { ++count; });
  int64_t end = 0;
  for (int label = 0; label < kProbeLabels; ++label) {
    for (size_t i = label; i < places.size(); i += kProbeLabels)
      end += std::exchange(places[i], end);
    ends[label] = end;
  }
  for_each_visit([&](int64_t& place, int64_t visit) { visits[place++] = visit; });
}

}  // namespace hotops::pq
