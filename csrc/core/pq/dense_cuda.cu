// The dense search in three kernels: decode to float16, score on the tensor cores, and check.
//
// Vectors are stored as the registers of mma instructions, so a warp loads its operands with
// coalesced 16-byte reads and needs neither shared memory nor barriers. Scores are pooled in
// registers: 4 bytes reach memory for each query and group of 64 centres.
#include "core/common/pack.cuh"
#include "core/pq/dense.h"
#include "core/pq/warp_query.cuh"

namespace hotops::pq {
namespace {

// A warp multiplies a tile of queries with a tile of centres. A fragment is 16 vectors by one step.
constexpr int kTile = 64;
constexpr int kFragments = kTile / 16;
constexpr int kTilesPerBlock = kVectorBlock / kTile;
constexpr int kQuad = 4;  // the lanes that share a row of an mma's result

using Operand = uint4[kFragments];

// Storage is [tile, step, fragment, lane] of uint4.
constexpr int kOperandSize = kFragments * kWarpSize;

// Which slot of a block is at `place` in its storage. A lane sees two of each eight columns, and
// this order makes all that it sees in a block one group.
__device__ int slot_at(int place) {
  return place % 8 / 2 * kGroupSlots + place / 8 * 2 + place % 2;
}
static_assert(kQuad * kGroupSlots == kVectorBlock);

// A block takes a tile, and a thread one uint4 of each step. Queries are stored times -2.
template <bool kCenters>
__global__ void decode_kernel(HalfCodewords codewords, Codes codes, HalfVectors vectors) {
  const auto code_at = [&](int in_tile) {
    const int64_t place = int64_t{blockIdx.x} * kTile + in_tile;
    const int in_block = place % kVectorBlock;
    return codes[kCenters ? place - in_block + slot_at(in_block) : min(place, codes.count - 1)];
  };
  if (threadIdx.x < kTile) {
    const uint8_t* code = code_at(threadIdx.x);
    float norm = 0.f;
    for (int s = 0; s < codewords.m; ++s) norm += codewords.norms[s * codewords.k + code[s]];
    vectors.norms[int64_t{blockIdx.x} * kTile + threadIdx.x] = norm;
  }

  const int lane = threadIdx.x % kWarpSize;
  const int upper_vector = threadIdx.x / kWarpSize * 16 + lane / kQuad;
  const uint8_t* const own_codes[] = {code_at(upper_vector), code_at(upper_vector + 8)};
  const auto* values = reinterpret_cast<const __half*>(codewords.values);
  for (int step = 0; step < codewords.steps(); ++step) {
    Pack<__half, 8> halves;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = step * kStepWidth + i / 2 * 8 + lane % kQuad * 2 + i % 2;
      const int subspace = column / codewords.width;
#pragma unroll
      for (int v = 0; v < 2; ++v) {
        float value = 0.f;
        if (subspace < codewords.m) {
          const int64_t codeword = subspace * codewords.k + own_codes[v][subspace];
          value = values[codeword * codewords.width + column % codewords.width];
        }
        // A query fragment alternates its two vectors; a centre fragment is two operands.
        const int word = kCenters ? 2 * v + i / 2 : i / 2 * 2 + v;
        halves[2 * word + i % 2] = kCenters ? value : -2.f * value;
      }
    }
    const int64_t operand = int64_t{blockIdx.x} * codewords.steps() + step;
    reinterpret_cast<uint4*>(vectors.values)[operand * kOperandSize + threadIdx.x] =
        same_bits<uint4>(halves);
  }
}

// sums += 16 queries times 8 centres, over one step.
__device__ __forceinline__ void multiply_add(float (&sums)[4], const uint4& queries, uint32_t low,
                                             uint32_t high) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(queries.x), "r"(queries.y), "r"(queries.z), "r"(queries.w), "r"(low), "r"(high));
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};\n"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(queries.x), "r"(queries.y), "r"(queries.z), "r"(queries.w), "r"(low), "r"(high));
#endif
}

__device__ __forceinline__ void load_operand(Operand& operand, const uint4* storage) {
#pragma unroll
  for (int f = 0; f < kFragments; ++f) operand[f] = __ldg(storage + f * kWarpSize);
}

// A warp scores one tile of queries against `blocks_per_warp` blocks of centres. Warps with the
// same y share queries, and those with the same z centres, through the L1 cache.
constexpr int kCenterWarps = 2;

__global__ void __launch_bounds__(kWarpSize* kTilesPerBlock* kCenterWarps, 1)
    score_kernel(DenseCenters centers, DenseScratch scratch, int blocks_per_warp) {
  const int lane = threadIdx.x;
  const int steps = centers.codewords.steps();
  const int64_t query_tile = int64_t{blockIdx.x} * kTilesPerBlock + threadIdx.y;
  const int first_tile =
      (blockIdx.y * kCenterWarps + threadIdx.z) * blocks_per_warp * kTilesPerBlock;
  const int end_tile =
      min(first_tile + blocks_per_warp * kTilesPerBlock, centers.leaves.slots() / kTile);
  if (first_tile >= end_tile) return;

  const auto operands = [&](const HalfVectors& vectors, int64_t tile) {
    return reinterpret_cast<const uint4*>(vectors.values) + tile * steps * kOperandSize + lane;
  };
  const uint4* const query_operands = operands(scratch.queries, query_tile);
  const uint4* center_operand = operands(centers.vectors, first_tile);
  const uint4* const last_center_operand = operands(centers.vectors, end_tile) - kOperandSize;
  Operand next_queries;
  Operand next_centers;
  load_operand(next_queries, query_operands);
  load_operand(next_centers, center_operand);

  float least[kFragments][2];
  for (int tile = first_tile; tile < end_tile; ++tile) {
    float sums[kFragments][2 * kFragments][4];
    const auto* norms = reinterpret_cast<const float2*>(centers.vectors.norms + tile * kTile);
#pragma unroll
    for (int c = 0; c < 2 * kFragments; ++c) {
      const float2 pair = __ldg(norms + c * kQuad + lane % kQuad);
#pragma unroll
      for (int q = 0; q < kFragments; ++q) {
        sums[q][c][0] = sums[q][c][2] = pair.x;
        sums[q][c][1] = sums[q][c][3] = pair.y;
      }
    }

    const auto take_step = [&](int step) {
      Operand queries;
      Operand columns;
#pragma unroll
      for (int f = 0; f < kFragments; ++f)
        queries[f] = next_queries[f], columns[f] = next_centers[f];
      if (center_operand != last_center_operand) center_operand += kOperandSize;
      load_operand(next_queries, query_operands + (step + 1 < steps ? step + 1 : 0) * kOperandSize);
      load_operand(next_centers, center_operand);
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
#pragma unroll
        for (int q = 0; q < kFragments; ++q) {
          multiply_add(sums[q][2 * f], queries[q], columns[f].x, columns[f].y);
          multiply_add(sums[q][2 * f + 1], queries[q], columns[f].z, columns[f].w);
        }
      }
    };
#pragma unroll 1
    for (int step = 0; step < steps; ++step) take_step(step);

#pragma unroll
    for (int q = 0; q < kFragments; ++q) {
#pragma unroll
      for (int v = 0; v < 2; ++v) {
        float& score = least[q][v];
        if (tile % kTilesPerBlock == 0) score = kInfinity;
#pragma unroll
        for (int c = 0; c < 2 * kFragments; ++c) {
          score = fminf(score, fminf(sums[q][c][2 * v], sums[q][c][2 * v + 1]));
        }
      }
    }
    if (tile % kTilesPerBlock < kTilesPerBlock - 1) continue;
    const int groups = centers.groups();
    float* scores = scratch.scores + (query_tile * kTile + lane / kQuad) * groups +
                    tile / kTilesPerBlock * kQuad + lane % kQuad;
#pragma unroll
    for (int row = 0; row < 2 * kFragments; ++row)
      scores[row * 8 * groups] = least[row / 2][row % 2];
  }
}

__global__ void __launch_bounds__(kQueryWarps* kWarpSize)
    check_kernel(const __grid_constant__ DenseCenters centers, DenseScratch scratch,
                 Search search) {
  const int64_t index = warp_in_grid();
  if (index >= search.queries.count) return;
  const int groups = centers.groups();
  const float* scores = scratch.scores + index * groups;
  WarpQuery<0> query(centers.leaves, search.queries[index]);
  const auto visit_group = [&](int group) {
    constexpr int kLeaves = kGroupSlots / kFanOut;
#pragma unroll 1
    for (int leaf = 0; leaf < kLeaves; ++leaf) query.visit_leaf(group * kLeaves + leaf);
  };

  float own_least = kInfinity;
  int own_group = 0;
#pragma unroll 8
  for (int group = threadIdx.x; group < groups; group += kWarpSize) {
    const float score = __ldg(scores + group);
    if (score < own_least) own_least = score, own_group = group;
  }
  float least = own_least;
  for (int step = 1; step < kWarpSize; step *= 2) {
    least = fminf(least, __shfl_xor_sync(~0u, least, step));
  }
  const int likeliest = warp_min(own_least == least ? own_group : ~0u);
  visit_group(likeliest);

  const float limit = __double2float_ru(
      score_limit(centers.codewords, scratch.queries.norms[index], from_bits(query.best())));
  // Only the few lanes that saw a score within the limit have their groups read again.
  for (unsigned lanes = __ballot_sync(~0u, own_least <= limit); lanes != 0; lanes &= lanes - 1) {
    for (int first = __ffs(lanes) - 1; first < groups; first += kWarpSize * kWarpSize) {
      const int group = first + threadIdx.x * kWarpSize;
      const bool possible = group < groups && group != likeliest && __ldg(scores + group) <= limit;
      for (unsigned rest = __ballot_sync(~0u, possible); rest != 0; rest &= rest - 1) {
        visit_group(first + (__ffs(rest) - 1) * kWarpSize);
      }
    }
  }
  query.write(search, index);
}

__global__ void scan_kernel(const __grid_constant__ Leaves leaves, Search search) {
  const int64_t index = warp_in_grid();
  if (index >= search.queries.count) return;
  WarpQuery<0> query(leaves, search.queries[index]);
  for (int leaf = 0; leaf * kFanOut < leaves.centers; ++leaf) query.visit_leaf(leaf);
  query.write(search, index);
}

}  // namespace

void decode_centers_cuda(const DenseCenters& centers, const Codes& slot_codes, Stream stream) {
  launch(decode_kernel<true>, {grid_extent(slot_codes.count / kTile), kOperandSize}, stream,
         centers.codewords, slot_codes, centers.vectors);
}

void search_dense_cuda(const DenseCenters& centers, const DenseScratch& scratch,
                       const Search& search, Stream stream) {
  const int64_t query_blocks = ceil_div<int64_t>(search.queries.count, kVectorBlock);
  launch(decode_kernel<false>, {grid_extent(query_blocks * kTilesPerBlock), kOperandSize}, stream,
         centers.codewords, search.queries, scratch.queries);

  // Enough steps to outweigh a warp's start, in shares that leave no warp idle.
  const int kStepsPerWarp = tuning("T_STEPS", 128);
  const int center_blocks = centers.leaves.slots() / kVectorBlock;
  const int most_blocks = ceil_div(kStepsPerWarp, kTilesPerBlock * centers.codewords.steps());
  const int shares = ceil_div(center_blocks, kCenterWarps * most_blocks);
  launch(score_kernel,
         {dim3(grid_extent(query_blocks), shares), dim3(kWarpSize, kTilesPerBlock, kCenterWarps)},
         stream, centers, scratch, ceil_div(center_blocks, kCenterWarps * shares));

  launch(check_kernel, query_launch_shape(search.queries.count), stream, centers, scratch, search);
}

void scan_leaves_cuda(const Leaves& leaves, const Search& search, Stream stream) {
  launch(scan_kernel, query_launch_shape(search.queries.count), stream, leaves, search);
}

}  // namespace hotops::pq
