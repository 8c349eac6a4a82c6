// A tile's sums in full float32, with 8 x 8 of them in each thread.
#pragma once

#include "core/gemm/portable/operand.cuh"

namespace hotops::gemm::portable {

template <class T, bool kAAlongK, bool kBAlongK>
class FloatSums {
 public:
  static constexpr int kThreads = 8 * kWarpSize;
  static constexpr int kBlocksPerMultiprocessor = 1;

  __device__ void add_step(StagedOperand<T, kAAlongK> a, StagedOperand<T, kBAlongK> b) {
#pragma unroll
    for (int pack = 0; pack < kStepPacks; ++pack) {
      Floats<4> rows[kSide], columns[kSide];
      read(rows, a, down(), pack);
      read(columns, b, across(), pack);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
#pragma unroll
        for (int at = 0; at < kSide * kSide; ++at) {
          recent_[at] = fmaf(rows[at / kSide][k], columns[at % kSide][k], recent_[at]);
        }
      }
    }
    if (++steps_ % kRecentSteps != 0) return;
#pragma unroll
    for (int at = 0; at < kSide * kSide; ++at) {
      earlier_[at] += recent_[at];
      recent_[at] = 0;
    }
  }

  __device__ void store(const ResultTile<T>& tile) const {
#pragma unroll
    for (int at = 0; at < kSide * kSide; ++at) {
      const int row = outer<kAAlongK>(down(), at / kSide);
      const int column = outer<kBAlongK>(across(), at % kSide);
      if (row >= tile.rows || column >= tile.columns) continue;
      tile.first[row * tile.stride + column] = earlier_[at] + recent_[at];
    }
  }

 private:
  static constexpr int kSide = 8;
  // A single running sum over a long k would be several times less accurate than cuBLAS's.
  static constexpr unsigned kRecentSteps = 8;

  // The threads form a square of 16 x 16, of which a warp has 4 x 8.
  __device__ static int down() { return threadIdx.x / 64 * 4 + threadIdx.x / 8 % 4; }
  __device__ static int across() { return threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8; }

  // A thread's i-th row or column. Neighbouring threads read neighbouring rows or packs.
  template <bool kAlongK>
  __device__ static int outer(int thread, int i) {
    return kAlongK ? thread + 16 * i : 4 * thread + i % 4 + i / 4 * 64;
  }

  // One pack of k for each of the thread's rows or columns.
  template <bool kAlongK>
  __device__ static void read(Floats<4> (&values)[kSide], StagedOperand<T, kAlongK> operand,
                              int thread, int pack) {
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      if constexpr (kAlongK) {
        values[i] = same_bits<Floats<4>>(uint4(operand.at(outer<true>(thread, i), pack)));
      } else {
        const auto four =
            same_bits<Floats<4>>(uint4(operand.at(4 * pack + i % 4, outer<false>(thread, i) / 4)));
#pragma unroll
        for (int j = 0; j < 4; ++j) values[i / 4 * 4 + j][i % 4] = four[j];
      }
    }
  }

  float recent_[kSide * kSide] = {};
  float earlier_[kSide * kSide] = {};
  unsigned steps_ = 0;
};

}  // namespace hotops::gemm::portable
