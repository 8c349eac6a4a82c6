// The flat index on the GPU. See flat.h for the idea.
//
// On Hopper a search has three steps: round the rows to float16; multiply them by the rounded
// vectors, keeping one bit of each score, which says whether the pair is a candidate; and measure
// the candidates exactly. Rows with many get another pass first: see Crowds.
// A score is |v|^2 - 2 x.v, the squared distance less the row's |x|^2.
#pragma once

#include "core/pq/flat.h"

namespace hotops::pq {

// A group is the vectors whose scores one thread holds, and a tile is those of one block.
inline constexpr int kGroupVectors = 64;
inline constexpr int kTileGroups = 4;
inline constexpr int kTileVectors = kTileGroups * kGroupVectors;
// How many vectors share one of bound_distances_cuda's results.
inline constexpr int kVectorsInABound = 8;

// Tensor cores need rows that are 16-byte aligned.
HOTOPS_HOST_DEVICE constexpr int rounded_width(int width) { return ceil_div(width, 8) * 8; }

// Of a row once the origin is subtracted, or the largest of each figure in a group of vectors.
struct alignas(16) Rounding {
  float scale;     // a power of two, by which the float16 values are to be multiplied
  float length;    // before rounding
  float residual;  // how far rounding moved it
  float usable;    // 1, or 0 for a row beyond largest_flat_value(), which is rounded to zeros
};

struct RoundedRows {
  uint16_t* values;     // float16 [count, rounded_width(width)]
  Rounding* roundings;  // [count]
  int64_t count;
  int width;
};

// The vectors by increasing length, so that those of a group can share a scale and an error bound.
// They are padded to whole tiles, with infinite scores.
struct ArrangedVectors {
  const int64_t* order;  // [count]: the vector at each place
  uint16_t* values;      // float16 [tiles * kTileVectors, rounded_width(width)], see value_row
  float* norms;          // [tiles * kTileVectors]: the squared lengths, see norm_slot
  Rounding* groups;      // [tiles * kTileGroups]
  int64_t count;

  HOTOPS_HOST_DEVICE int64_t tiles() const { return ceil_div<int64_t>(count, kTileVectors); }

  // A tile's groups take turns, as the tensor cores give each thread 2 columns out of every 8.
  HOTOPS_HOST_DEVICE static int value_row(int group, int member) {
    return (member / 2 * kTileGroups + group) * 2 + member % 2;
  }

  // They take turns here too, so that the 16-byte loads of a warp lie side by side.
  HOTOPS_HOST_DEVICE static int norm_slot(int group, int member) {
    return (member / 4 * kTileGroups + group) * 4 + member % 4;
  }
};

// The least lower bound and the least upper bound among a row's scores in one tile.
struct alignas(8) TileBounds {
  float lower;
  float upper;
};

struct Candidates {
  uint64_t* masks;     // [tiles, rows, kTileGroups], with a bit for each member of a group
  TileBounds* bounds;  // [tiles, rows], only in a search for the one nearest vector
};

// A row far from the origin can have many candidates in one group. The first of those stands for
// them, and the rows with the same first one are its crowd. They all lie near that vector, so they
// are searched again with it as the origin.
struct Crowds {
  static constexpr int kRowsAtOnce = 128;

  int32_t* starts;  // [count() + 1]: each one's size and then its start in `rows`; last, their end
  int32_t* rows;    // [most_rows()], with -1 to pad each crowd to a multiple of kRowsAtOnce
  int64_t vectors;

  // With few vectors, each has several crowds, since atomics on one count take turns.
  HOTOPS_HOST_DEVICE int64_t copies() const { return vectors <= 1 << 14 ? 4 : 1; }
  HOTOPS_HOST_DEVICE int64_t count() const { return copies() * vectors; }
  HOTOPS_HOST_DEVICE int of(int place, unsigned block) const {
    return static_cast<int>((block & (copies() - 1)) * vectors + place);
  }
  HOTOPS_HOST_DEVICE int place_of(int crowd) const { return crowd % static_cast<int>(vectors); }
  [[nodiscard]] int64_t most_rows(int64_t searched) const {
    return searched + (kRowsAtOnce - 1) * std::min(searched, count());
  }
};

// For at most 2^23 rows.
struct NearestSearch {
  Vectors rows;
  const Rounding* roundings;
  Vectors vectors;
  ArrangedVectors arranged;
  Candidates candidates;
  Crowds crowds;
  // While a row waits in a crowd, these hold the crowd's complement and the bits of its rank there.
  int32_t* labels;
  float* distances;
};

// These run on any GPU. `pairs` are those of pair_key().
void round_rows_cuda(const Vectors& rows, const float* origin, const RoundedRows& rounded,
                     Stream stream);
void arrange_vectors_cuda(const RoundedRows& rounded, const ArrangedVectors& arranged,
                          Stream stream);
void measure_pairs_cuda(const Vectors& rows, const Vectors& vectors, const int64_t* pairs,
                        int64_t count, float* distances, Stream stream);
// Measures the candidates of mark_nearest_cuda. It writes a row's nearest, or puts it in a crowd.
void choose_nearest_cuda(const NearestSearch& search, Stream stream);
// Adds the number of candidates to `count`. Unless `pairs` is null, it also lists them there from
// the old `count` on, in no fixed order.
void list_candidates_cuda(const uint64_t* masks, int64_t rows, const ArrangedVectors& arranged,
                          int64_t* count, int64_t* pairs, Stream stream);

// These need Hopper, as core/gemm does.

// Marks the vectors that may be a row's nearest in their tile.
void mark_nearest_cuda(const RoundedRows& rows, const ArrangedVectors& vectors,
                       const Candidates& candidates, Stream stream);
// Finishes what choose_nearest_cuda left.
void choose_in_crowds_cuda(const NearestSearch& search, Stream stream);
// Marks the vectors that may lie within a row's squared radius.
void mark_within_cuda(const RoundedRows& rows, const ArrangedVectors& vectors, const float* radii,
                      uint64_t* masks, Stream stream);
// Fills [rows, tiles * kTileVectors / kVectorsInABound] upper bounds, each on a row's distance to
// the nearest of a few vectors. No vector counts for two of them.
void bound_distances_cuda(const RoundedRows& rows, const ArrangedVectors& vectors, float* bounds,
                          Stream stream);

}  // namespace hotops::pq
