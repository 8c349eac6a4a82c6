// The approximate half of the dense search: decode to float16, and score on the tensor cores.
//
// Vectors are stored in the layout of mma fragments, so a warp loads its operands with coalesced
// 16-byte reads and needs neither shared memory nor barriers. The minimum over each group of 64
// centres is taken in registers, so only 4 bytes are written for each query and group.
#include "core/common/launch.cuh"
#include "core/common/mma.cuh"
#include "core/pq/dense.h"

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

// The slot that is stored at `place` in a block of centres. A lane holds two of every eight columns
// of an mma's result. In this order they all belong to one group, whose minimum needs no shuffle.
__device__ int slot_at(int place) {
  return place % 8 / 2 * kGroupSlots + place / 8 * 2 + place % 2;
}
static_assert(kQuad * kGroupSlots == kVectorBlock);

// One block decodes a tile, and each thread one uint4 of each step. Queries are multiplied by -2.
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
    // Two centres' norms are stored as a, b, a, b, so one load initialises an mma's accumulator.
    float* norms = vectors.norms + 2 * (int64_t{blockIdx.x} * kTile + threadIdx.x);
    if (kCenters) norms -= threadIdx.x % 2, norms[2] = norm;
    norms[0] = norm;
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

using Sums = Floats<4>;  // two centres, for each of two queries

__device__ __forceinline__ void load_operand(Operand& operand, const uint4* storage) {
#pragma unroll
  for (int f = 0; f < kFragments; ++f) operand[f] = __ldg(storage + f * kWarpSize);
}

// Warps with the same y share queries in the L1 cache. Warps with the same z share centres.
constexpr int kCenterWarps = 2;
constexpr int kScoreThreads = kWarpSize * kTilesPerBlock * kCenterWarps;

// A warp's work: one tile of queries against `blocks_per_warp` blocks of centres.
class WarpWork {
 public:
  __device__ WarpWork(const DenseCenters& centers, const DenseScratch& scratch, int blocks_per_warp)
      : first_block((blockIdx.y * kCenterWarps + threadIdx.z) * blocks_per_warp),
        end_block(min(first_block + blocks_per_warp, centers.leaves.slots() / kVectorBlock)),
        groups_(centers.groups()) {
    const int lane = threadIdx.x;
    const int64_t query_tile = int64_t{blockIdx.x} * kTilesPerBlock + threadIdx.y;
    const auto operands = [&](const HalfVectors& vectors, int64_t tile) {
      return reinterpret_cast<const uint4*>(vectors.values) +
             tile * centers.codewords.steps() * kOperandSize + lane;
    };
    query_operands = operands(scratch.queries, query_tile);
    center_operands = operands(centers.vectors, first_block * kTilesPerBlock);
    norms_ = reinterpret_cast<const float4*>(centers.vectors.norms) +
             first_block * (kVectorBlock / 2) + lane % kQuad;
    scores_ = scratch.scores + (query_tile * kTile + lane / kQuad) * groups_ + first_block * kQuad +
              lane % kQuad;
  }

  // The squared norms of the next 8 centres, as an mma's initial accumulator.
  __device__ Sums next_norms() {
    norms_ += kQuad;
    return same_bits<Sums>(__ldg(norms_ - kQuad));
  }

  __device__ void keep_minima(int fragment, const Sums& sums) {
    least_[2 * fragment] = fminf(least_[2 * fragment], fminf(sums[0], sums[1]));
    least_[2 * fragment + 1] = fminf(least_[2 * fragment + 1], fminf(sums[2], sums[3]));
  }

  __device__ void finish_block() {
#pragma unroll
    for (int row = 0; row < 2 * kFragments; ++row) scores_[row * 8 * groups_] = least_[row];
    least_ = filled<2 * kFragments>(kInfinity);
    scores_ += kQuad;
  }

  int first_block;
  int end_block;
  const uint4* query_operands;
  const uint4* center_operands;

 private:
  int groups_;
  const float4* norms_;
  float* scores_;
  Floats<2 * kFragments> least_ = filled<2 * kFragments>(kInfinity);
};

// Short vectors: the queries stay in registers, and the centres are loaded 16 at a time.
constexpr int kMaxHeldSteps = 4;

template <int kSteps>
__global__ void __launch_bounds__(kScoreThreads, 2)
    score_short_kernel(DenseCenters centers, DenseScratch scratch, int blocks_per_warp) {
  WarpWork work(centers, scratch, blocks_per_warp);
  Operand queries[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    load_operand(queries[step], work.query_operands + step * kOperandSize);
  }
  const uint4* operands = work.center_operands;
  for (int block = work.first_block; block < work.end_block; ++block) {
#pragma unroll 1
    for (int tile = 0; tile < kTilesPerBlock; ++tile, operands += kSteps * kOperandSize) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        uint4 columns[kSteps];
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          columns[step] = __ldg(operands + step * kOperandSize + f * kWarpSize);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Sums norms = work.next_norms();
          Sums sums[kFragments];
#pragma unroll
          for (int step = 0; step < kSteps; ++step) {
            const auto words = same_bits<Pack<uint32_t, 4>>(columns[step]);
#pragma unroll
            for (int q = 0; q < kFragments; ++q) {
              sums[q] =
                  multiply_add<__half>(queries[step][q], {words[2 * half], words[2 * half + 1]},
                                       step == 0 ? norms : sums[q]);
            }
          }
#pragma unroll
          for (int q = 0; q < kFragments; ++q) work.keep_minima(q, sums[q]);
        }
      }
    }
    work.finish_block();
  }
}

// Long vectors: a tile's accumulators stay in registers, and the operands are double-buffered.
__global__ void __launch_bounds__(kScoreThreads, 1)
    score_long_kernel(DenseCenters centers, DenseScratch scratch, int blocks_per_warp) {
  WarpWork work(centers, scratch, blocks_per_warp);
  const int steps = centers.codewords.steps();
  const uint4* operands = work.center_operands;
  for (int block = work.first_block; block < work.end_block; ++block) {
#pragma unroll 1
    for (int tile = 0; tile < kTilesPerBlock; ++tile, operands += int64_t{steps} * kOperandSize) {
      Operand queries[2];
      Operand columns[2];
      Sums sums[kFragments][2 * kFragments];
      const auto fetch = [&](int step, int buffer) {
        load_operand(queries[buffer], work.query_operands + step * kOperandSize);
        load_operand(columns[buffer], operands + step * kOperandSize);
      };
      const auto multiply = [&](int buffer) {
#pragma unroll
        for (int c = 0; c < 2 * kFragments; ++c) {
          const auto words = same_bits<Pack<uint32_t, 4>>(columns[buffer][c / 2]);
#pragma unroll
          for (int q = 0; q < kFragments; ++q) {
            sums[q][c] = multiply_add<__half>(queries[buffer][q],
                                              {words[c % 2 * 2], words[c % 2 * 2 + 1]}, sums[q][c]);
          }
        }
      };

      fetch(0, 0);
#pragma unroll
      for (int c = 0; c < 2 * kFragments; ++c) {
        const Sums norms = work.next_norms();
#pragma unroll
        for (int q = 0; q < kFragments; ++q) sums[q][c] = norms;
      }
#pragma unroll 1
      for (int step = 1; step < steps; step += 2) {
        fetch(step, 1);
        multiply(0);
        fetch(min(step + 1, steps - 1), 0);
        multiply(1);
      }
      if (steps % 2 == 1) multiply(0);
#pragma unroll
      for (int c = 0; c < 2 * kFragments; ++c) {
#pragma unroll
        for (int q = 0; q < kFragments; ++q) work.keep_minima(q, sums[q][c]);
      }
    }
    work.finish_block();
  }
}

template <int kSteps = kMaxHeldSteps>
auto score_kernel(int steps) {
  if constexpr (kSteps == 0) {
    return score_long_kernel;
  } else {
    return steps == kSteps ? score_short_kernel<kSteps> : score_kernel<kSteps - 1>(steps);
  }
}

}  // namespace

void decode_centers_cuda(const DenseCenters& centers, const Codes& slot_codes, Stream stream) {
  launch(decode_kernel<true>, {grid_extent(slot_codes.count / kTile), kOperandSize}, stream,
         centers.codewords, slot_codes, centers.vectors);
}

void score_groups_cuda(const DenseCenters& centers, const DenseScratch& scratch,
                       const Codes& queries, Stream stream) {
  const int64_t query_blocks = ceil_div<int64_t>(queries.count, kVectorBlock);
  launch(decode_kernel<false>, {grid_extent(query_blocks * kTilesPerBlock), kOperandSize}, stream,
         centers.codewords, queries, scratch.queries);

  // Give each warp enough steps to amortise its start-up, and split the centres evenly.
  constexpr int kStepsPerWarp = 48;
  const int center_blocks = centers.leaves.slots() / kVectorBlock;
  const int most_blocks = ceil_div(kStepsPerWarp, kTilesPerBlock * centers.codewords.steps());
  const int splits = ceil_div(center_blocks, kCenterWarps * most_blocks);
  launch(score_kernel(centers.codewords.steps()),
         {dim3(grid_extent(query_blocks), splits), dim3(kWarpSize, kTilesPerBlock, kCenterWarps)},
         stream, centers, scratch, ceil_div(center_blocks, kCenterWarps * splits));
}

}  // namespace hotops::pq
