// Decides which rows are removed as near-duplicates: those that are near an earlier, kept row.
// It does so for several thresholds at once. A mask has one bit for each.
#pragma once

#include <cstdint>

namespace hotops::pq {

// Pairs of rows with earlier < later, sorted by their earlier row.
struct NearPairs {
  int64_t count;
  const int64_t* earlier;
  const int64_t* later;
  int32_t* masks;  // the thresholds that each pair meets
};

// One entry for each row.
struct RowVerdicts {
  int32_t* alive;      // the thresholds at which it is not known to be removed
  int32_t* undecided;  // the thresholds at which a pair that is not listed may still remove it
  int64_t* representatives;  // the earliest row known to remove it at `main_mask`, or itself
  int32_t main_mask;
};

// Applies each pair whose earlier row is surely kept. A pair's mask is left with the thresholds at
// which it has to wait for its earlier row's verdict, and its later row is then undecided too.
void resolve_near_pairs(const NearPairs& pairs, const RowVerdicts& rows);

// Every label of `rows` rows, which each have `probes` of them.
struct ProbeLabels {
  const uint16_t* labels;
  int64_t rows;
  int64_t probes;
};

inline constexpr int kProbeBits = 16;
inline constexpr int kProbeLabels = 1 << 16;

// Writes (row << kProbeBits | probe) for each label to `visits`, sorted by label and then by row.
// `ends` [kProbeLabels] says where each label's visits end.
void sort_visits(const ProbeLabels& probes, int64_t* visits, int64_t* ends, int threads);

}  // namespace hotops::pq
