// The shapes of a tile of the result, and the part of one that a thread holds.
#pragma once

#include "core/common/launch.cuh"
#include "core/gemm/tensor_map.cuh"

namespace hotops::gemm {

inline constexpr int kTileRows = 128;
inline constexpr int kStepDepth = 64;  // the values of k in a stage
inline constexpr int kSlabRows = 64;   // of one wgmma
inline constexpr int kWarpgroupSize = 4 * kWarpSize;
inline constexpr int kClusterBlocks = 2;

// Tells the compiler that the whole warp has this value. What follows from it can then stay in the
// uniform registers, and the accumulators leave few of the others.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0U, value, 0); }

// The two warpgroups take turns with whole tiles, so one's epilogue hides under the other's wgmmas.
struct PingPong {
  static constexpr int kColumns = 192;
  static constexpr int kSlabs = 2;  // for each warpgroup
  static constexpr int kStages = 5;
};

// Each warpgroup has half of every tile. That loads less, but no wgmma runs during the epilogue.
struct Cooperative {
  static constexpr int kColumns = 256;
  static constexpr int kSlabs = 1;
  static constexpr int kStages = 4;
};

struct Tile {
  int group;
  RowWindow window;  // the group's rows of A
  int m;             // its first row and column in the group's result
  int n;
  int rows;            // that lie in that result; 0 in a tile that only keeps its block in step
  int64_t result_row;  // its first row among the results of all groups
  int steps;           // of kStepDepth; the same in both blocks of a cluster
  bool shares_b;       // whether the other block of the cluster has the same group and n
};

template <class Shape>
struct Accumulators {
  // sums[slab][4 * j + 2 * i + c] is at row(slab, i) + lane / 4 and at column
  // 8 * j + 2 * (lane % 4) + c.
  float sums[Shape::kSlabs][Shape::kColumns / 2];

  // The first of 8 rows of the tile that this warp holds.
  __device__ static int row(int slab, int i) {
    const int warp = threadIdx.x / kWarpSize % (8 / Shape::kSlabs);
    return kSlabRows * slab + 16 * warp + 8 * i;
  }
};

}  // namespace hotops::gemm
