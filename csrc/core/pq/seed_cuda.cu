// One block seeds one subspace from start to finish, with a thread for each lane of pieces.
#include <cub/block/block_scan.cuh>

#include "core/common/launch.cuh"
#include "core/common/pack.cuh"
#include "core/pq/seed.h"

namespace hotops::pq {
namespace {

// The pieces that a thread has in flight.
constexpr int kBatch = 2;

using Total = unsigned long long;
using Scan = cub::BlockScan<Total, kSeedLanes, cub::BLOCK_SCAN_WARP_SCANS>;

struct Shared {
  Scan::TempStorage scan;
  Total potentials[kSeedTrials];
  int trials[kSeedTrials];
  uint32_t largest;
};

class SubspaceSeeder {
 public:
  __device__ SubspaceSeeder(const Seeding& seeding, Shared& shared)
      : seeding_(seeding),
        shared_(shared),
        count_(seeding.count),
        width_(seeding.shape.width),
        pieces_(seeding.pieces + int64_t{blockIdx.x} * width_ * count_),
        nearest_(seeding.nearest + int64_t{blockIdx.x} * count_),
        trials_(seeding.trials + int64_t{blockIdx.x} * width_ * kSeedTrials) {}

  __device__ void run() {
    const int k = seeding_.shape.k;
    const bool* live = seeding_.live + int64_t{blockIdx.x} * k;
    float* codewords = seeding_.codewords + int64_t{blockIdx.x} * k * width_;
    for (int p = threadIdx.x; p < count_; p += kSeedLanes) nearest_[p] = kFarAway;
    for (int code = 0; code < k; ++code) {
      if (live[code]) add_codeword(codewords + int64_t{code} * width_);
    }
    for (int code = 0; code < k; ++code) {
      if (live[code]) continue;
      float* codeword = codewords + int64_t{code} * width_;
      const int piece = choose_piece(code);
      for (int i = threadIdx.x; i < width_; i += kSeedLanes) codeword[i] = value(piece, i);
      __syncthreads();
      add_codeword(codeword);
    }
  }

 private:
  __device__ float value(int piece, int i) const {
    return __ldg(pieces_ + int64_t{i} * count_ + piece);
  }

  // Calls body(piece, distances) for this thread's pieces. distances[t] is the piece's distance to
  // its nearest codeword if point t were added. points: [width, kPoints]
  template <int kPoints, int kPieces, class Body>
  __device__ void for_each_nearest_with(const float* points, const Body& body) const {
    for (int first = threadIdx.x; first < count_; first += kPieces * kSeedLanes) {
      Floats<kPoints> sums[kPieces] = {};
#pragma unroll 2
      for (int i = 0; i < width_; ++i) {
        const auto coordinates = reinterpret_cast<const Floats<kPoints>*>(points)[i];
#pragma unroll
        for (int p = 0; p < kPieces; ++p) {
          const float x = value(min(first + p * kSeedLanes, count_ - 1), i);
#pragma unroll
          for (int t = 0; t < kPoints; ++t) sums[p][t] += squared_difference(x, coordinates[t]);
        }
      }
#pragma unroll
      for (int p = 0; p < kPieces; ++p) {
        const int piece = first + p * kSeedLanes;
        if (piece >= count_) break;
        const float so_far = nearest_[piece];
        body(piece, generate<kPoints>([&](int t) { return fminf(so_far, sums[p][t]); }));
      }
    }
  }

  __device__ void add_codeword(const float* codeword) {
    largest_ = 0.f;
    for_each_nearest_with<1, 4 * kBatch>(codeword, [&](int piece, Floats<1> distance) {
      nearest_[piece] = distance[0];
      largest_ = fmaxf(largest_, distance[0]);
    });
  }

  __device__ int choose_piece(int code) {
    if (threadIdx.x < kSeedTrials) shared_.potentials[threadIdx.x] = 0;
    if (threadIdx.x == 0) shared_.largest = 0;
    __syncthreads();
    atomicMax(&shared_.largest, bits_of(largest_));
    __syncthreads();
    if (shared_.largest == 0) return 0;
    const SeedWeights weights(from_bits(shared_.largest));
    draw_trials(code, weights);

    uint32_t potentials[kSeedTrials] = {};
    for_each_nearest_with<kSeedTrials, kBatch>(trials_, [&](int, Floats<kSeedTrials> distances) {
#pragma unroll
      for (int trial = 0; trial < kSeedTrials; ++trial)
        potentials[trial] += weights(distances[trial]);
    });
#pragma unroll
    for (int trial = 0; trial < kSeedTrials; ++trial) {
      Total sum = potentials[trial];
      for (int step = 1; step < kWarpSize; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
      if (threadIdx.x % kWarpSize == 0) atomicAdd(shared_.potentials + trial, sum);
    }
    __syncthreads();
    int best = 0;
    for (int trial = 1; trial < kSeedTrials; ++trial) {
      if (shared_.potentials[trial] < shared_.potentials[best]) best = trial;
    }
    return shared_.trials[best];
  }

  __device__ void draw_trials(int code, SeedWeights weights) {
    uint32_t lane_weight = 0;
    for (int p = threadIdx.x; p < count_; p += kSeedLanes) lane_weight += weights(nearest_[p]);
    Total start = 0;
    Total total = 0;
    Scan(shared_.scan).ExclusiveSum(Total{lane_weight}, start, total);

    const Total my_target = seeding_.draw(blockIdx.x, code, threadIdx.x % kSeedTrials, total);
#pragma unroll 1
    for (int trial = 0; trial < kSeedTrials; ++trial) {
      const Total target = __shfl_sync(~0u, my_target, trial);
      if (target >= start && target - start < lane_weight) {
        shared_.trials[trial] = piece_in_lane(nearest_, weights, threadIdx.x, target - start);
      }
    }
    __syncthreads();
    for (int slot = threadIdx.x; slot < width_ * kSeedTrials; slot += kSeedLanes) {
      trials_[slot] = value(shared_.trials[slot % kSeedTrials], slot / kSeedTrials);
    }
    __syncthreads();
  }

  const Seeding& seeding_;
  Shared& shared_;
  int count_;
  int width_;
  const float* pieces_;
  float* nearest_;
  float* trials_;
  float largest_ = kFarAway;  // of this thread's pieces
};

__global__ void __launch_bounds__(kSeedLanes) seed_kernel(const __grid_constant__ Seeding seeding) {
  __shared__ Shared shared;
  SubspaceSeeder(seeding, shared).run();
}

}  // namespace

void seed_cuda(const Seeding& seeding, Stream stream) {
  launch(seed_kernel, {grid_extent(seeding.shape.m), kSeedLanes}, stream, seeding);
}

}  // namespace hotops::pq
