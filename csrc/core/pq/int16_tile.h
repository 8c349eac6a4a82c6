// The CPU's fast pass over a tile of rows and vectors. int16 multiplies at up to twice float32's
// rate, and its sums are exact.
#pragma once

#include <cstdint>
#include <vector>

namespace hotops::pq {

inline constexpr int kTileRows = 12;
inline constexpr int kPanelVectors = 32;

// No row or vector may be longer than 32767, so that no dot product overflows.
struct Int16Tile {
  int pairs;                // of columns
  const int16_t* rows;      // [kTileRows, pairs, 2]
  const float* row_scales;  // [kTileRows]
  const float* limits;      // [kTileRows]
  const int16_t* panel;     // [pairs, kPanelVectors, 2]
  const float* scales;      // [kPanelVectors]
  const float* offsets;     // [kPanelVectors]
};

struct TileScores {
  float scores[kTileRows][kPanelVectors];  // offset - dot product * scale * row scale
  uint32_t hits[kTileRows];                // a bit for each score that is at most the row's limit
};

using TileKernel = void (*)(const Int16Tile&, TileScores&);

// The kernels that this CPU can run, the fastest last. All give the same bits.
std::vector<TileKernel> tile_kernels();

}  // namespace hotops::pq
