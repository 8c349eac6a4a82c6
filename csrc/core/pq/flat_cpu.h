// The flat index on the CPU. No score is written to memory.
#pragma once

#include <vector>

#include "core/pq/flat.h"
#include "core/pq/int16_tile.h"

namespace hotops::pq {

struct Neighbour {
  int64_t row;
  int32_t vector;
  float distance;
};

// `pairs` are those of pair_key().
void measure_pairs_cpu(const Vectors& rows, const Vectors& vectors, const int64_t* pairs,
                       int64_t count, float* distances);

// A row with NaN or a value beyond largest_flat_value() is at an infinite distance from everything.
class FlatCpu {
 public:
  // `vectors` and `origin` [width] must outlive the index, and hold no such value. The bounds are
  // tightest if `origin` lies amid the vectors.
  FlatCpu(const Vectors& vectors, const float* origin, int threads);

  // Writes [rows, count] results, nearest first. Ties go to the lowest index.
  void nearest(const Vectors& rows, int count, int32_t* labels, float* distances,
               int threads) const;

  // The pairs that are at most `radius` apart, ordered by row and then by vector.
  [[nodiscard]] std::vector<Neighbour> within(const Vectors& rows, float radius, int threads) const;

 private:
  class Block;

  struct alignas(64) PanelPair {
    int16_t values[kPanelVectors][2];
  };

  Vectors vectors_;
  const float* origin_;
  int pairs_;
  int64_t panels_;
  DistanceError error_;
  std::vector<PanelPair> values_;  // [panels, pairs]
  std::vector<float> scales_;
  std::vector<float> offsets_;  // each vector's part of the lower bound; NaN in the padding
  std::vector<float> margins_;  // its part of the gap between the bounds
};

}  // namespace hotops::pq
