// Brute-force search, for data on which the tree prunes little: each query against every centre.
#pragma once

#include "core/pq/search.h"

namespace hotops::pq {

// tables: [m, k, k], indexed by subspace and two codes.
void search_dense_cpu(const float* tables, int k, const Codes& centers, const Search& search,
                      int threads);

// On the GPU, tensor cores score decoded float16 vectors and keep the best score of each group of
// centres. Only groups that could hold the nearest centre, given the rounding, are checked exactly.
inline constexpr int kGroupSlots = 64;
// The vector count is padded to whole blocks, and the width to whole steps (an mma's k dimension).
inline constexpr int kVectorBlock = kSlotMultiple;
inline constexpr int kStepWidth = 16;
// The largest magnitude in HalfCodewords.
inline constexpr double kHalfRange = 1024;

// The codewords, moved near the origin and scaled.
struct HalfCodewords : Shape {
  const uint16_t* values;  // [m, k, width] of float16
  const float* norms;      // [m, k]: the squared lengths of `values`
  double scale;

  HOTOPS_HOST_DEVICE int steps() const { return ceil_div(columns(), kStepWidth); }
};

// Decoded codes, in the layout of mma fragments.
struct HalfVectors {
  uint16_t* values;  // [vectors, steps * kStepWidth]
  float* norms;      // [vectors, 2]: a query uses the first; centres a, b are stored a, b, a, b
};

struct DenseCenters {
  Leaves leaves;
  HalfCodewords codewords;
  HalfVectors vectors;

  HOTOPS_HOST_DEVICE int groups() const { return leaves.slots() / kGroupSlots; }
};

struct DenseScratch {
  HalfVectors queries;
  float* scores;  // [queries in whole blocks, groups]
};

// A score is |c|^2 - 2 q.c on the rounded vectors. Returns the largest that a centre can get if
// its exact distance is at most `distance`.
HOTOPS_HOST_DEVICE double score_limit(const HalfCodewords& codewords, double query_norm,
                                      double distance) {
  const double columns = codewords.steps() * kStepWidth;
  // The float32 distance may lie below the true one, by rounding and by underflow.
  const double squared = distance * (1 + (columns + 4) * 0x1p-22) + columns * 0x1p-148;
  const double apart = sqrt(squared) * codewords.scale;
  // Rounding to float16 moves each of the two vectors in proportion to its length.
  const double length = sqrt(query_norm);
  const double radius = apart + 1.02 * 0x1p-11 * (2 * length + apart) + sqrt(columns) * 0x1p-23;
  // Tensor cores truncate their sums, and the norms are rounded sums too.
  const double magnitude = 2 * length + radius;
  return radius * radius - query_norm + (columns + 16) * 0x1p-22 * magnitude * magnitude;
}

void decode_centers_cuda(const DenseCenters& centers, const Codes& slot_codes, Stream stream);

// Decodes the queries and writes their approximate scores to `scratch`.
void score_groups_cuda(const DenseCenters& centers, const DenseScratch& scratch,
                       const Codes& queries, Stream stream);

void search_dense_cuda(const DenseCenters& centers, const DenseScratch& scratch,
                       const Search& search, Stream stream);

// Compares exactly with every leaf, and needs no memory.
void scan_leaves_cuda(const Leaves& leaves, const Search& search, Stream stream);

}  // namespace hotops::pq
