// Deals the tiles to a persistent grid, two neighbours to each cluster. The groups' sizes are read
// on the device, so the host never needs them.
//
// A group's tiles go down each column of a band of rows before the next column. Neighbours then
// mostly share their B, and the tiles that run at one time form a square, which L2 can hold.
#pragma once

#include "core/gemm/tile.cuh"

namespace hotops::gemm {

class BandScheduler {
 public:
  // `tile_columns` is how far n moves from one tile to the next.
  BandScheduler(const Problem& problem, int tile_columns)
      : ends_(problem.ends),
        groups_(problem.groups),
        m_(problem.m),
        k_(problem.k),
        groups_cut_k_(problem.layout == Layout::kTN),
        tile_columns_(tile_columns),
        column_tiles_(ceil_div(problem.n, tile_columns)),
        band_tiles_(problem.k <= kShortDepth ? 16 : 8) {}

  // No more clusters than this can have work.
  [[nodiscard]] int64_t most_clusters() const {
    const int64_t row_tiles = ceil_div(m_, kTileRows);
    const int64_t of_groups = groups_cut_k_ ? row_tiles * groups_ : row_tiles + groups_ - 1;
    return (of_groups * column_tiles_ + groups_) / kClusterBlocks;
  }

  // Where a warp is. Each walks through all of its block's tiles.
  struct Cursor {
    int pair = blockIdx.x / kClusterBlocks;  // counted from the group's first
    int group = -1;
    RowWindow window{0, 0};
    int tiles = 0;
  };

  // Returns false after the last tile.
  __device__ bool next(Cursor& at, Tile& tile) const {
    while (2 * at.pair >= at.tiles) {
      at.pair -= (at.tiles + 1) / 2;
      if (++at.group == groups_) return false;
      const int first = at.window.first + at.window.count;
      const int end = ends_ != nullptr ? uniform(__ldg(ends_ + at.group)) : groups_cut_k_ ? k_ : m_;
      at.window = {first, end - first};
      at.tiles = ceil_div(result_rows(at), kTileRows) * column_tiles_;
    }
    const int index = 2 * at.pair + blockIdx.x % kClusterBlocks;
    const int row_tiles = ceil_div(result_rows(at), kTileRows);
    const uint2 own = locate(min(index, at.tiles - 1), row_tiles);
    const uint2 other = locate(min(index ^ 1, at.tiles - 1), row_tiles);
    at.pair += gridDim.x / kClusterBlocks;

    tile.group = at.group;
    tile.window = at.window;
    tile.m = own.x * kTileRows;
    tile.n = own.y * tile_columns_;
    tile.rows = index < at.tiles ? min(result_rows(at) - tile.m, kTileRows) : 0;
    tile.result_row = (groups_cut_k_ ? int64_t{at.group} * m_ : at.window.first) + tile.m;
    // An empty group multiplies one stage of zeros.
    tile.steps = max(ceil_div(groups_cut_k_ ? at.window.count : k_, kStepDepth), 1);
    tile.shares_b = own.y == other.y;
    return true;
  }

 private:
  // Beyond this k, a taller band of A would no longer stay in L2.
  static constexpr int kShortDepth = 2048;

  __device__ int result_rows(const Cursor& at) const {
    return groups_cut_k_ ? m_ : at.window.count;
  }

  // A tile's row and column. The last band takes the rest, as a thin one would read all of B again.
  __device__ uint2 locate(unsigned index, unsigned row_tiles) const {
    const unsigned last_band = max((row_tiles + band_tiles_ / 2) / band_tiles_, 1U) - 1;
    const unsigned band = min(index / (band_tiles_ * column_tiles_), last_band);
    const unsigned top = band * band_tiles_;
    const unsigned height = band == last_band ? row_tiles - top : band_tiles_;
    const unsigned in_band = index - top * column_tiles_;
    return {top + in_band % height, in_band / height};
  }

  const int32_t* ends_;
  int groups_;
  int m_;
  int k_;
  bool groups_cut_k_;
  int tile_columns_;
  int column_tiles_;
  unsigned band_tiles_;
};

}  // namespace hotops::gemm
