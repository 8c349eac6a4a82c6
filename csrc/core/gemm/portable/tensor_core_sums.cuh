// A tile's sums on the tensor cores, for 16-bit operands and for TF32. Each of four warps has a
// quarter of the tile, which takes the fewest reads of shared memory.
#pragma once

#include "core/common/mma.cuh"
#include "core/gemm/portable/operand.cuh"

namespace hotops::gemm::portable {

template <class T, bool kAAlongK, bool kBAlongK>
class TensorCoreSums {
 public:
  static constexpr int kThreads = 4 * kWarpSize;
  static constexpr int kBlocksPerMultiprocessor = 2;

  __device__ void add_step(StagedOperand<T, kAAlongK> a, StagedOperand<T, kBAlongK> b) {
#pragma unroll
    for (int pack = 0; pack < kStepPacks; pack += 2) {
      uint4 rows[kFragments], columns[kFragments];
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        rows[i] = fragment<false>(a, first_row() + 16 * i, pack);
        columns[i] = fragment<true>(b, first_column() + 16 * i, pack);
      }
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
#pragma unroll
        for (int j = 0; j < kFragments; ++j) {
          const uint4& both = columns[j];
          sums_[i][2 * j] = multiply_add<T>(rows[i], {both.x, both.y}, sums_[i][2 * j]);
          sums_[i][2 * j + 1] = multiply_add<T>(rows[i], {both.z, both.w}, sums_[i][2 * j + 1]);
        }
      }
    }
  }

  // The thread has the sums of these rows and columns of the tile.
  static constexpr int kRows = 8, kColumns = 16;
  __device__ static int row(int i) { return first_row() + 8 * i + lane() / 4; }
  __device__ static int column(int j) {
    return first_column() + j / 2 * 8 + lane() % 4 * 2 + j % 2;
  }
  __device__ float at(int i, int j) const { return sums_[i / 2][j / 2][i % 2 * 2 + j % 2]; }

  __device__ void store(const ResultTile<T>& tile) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; j += 2) {
        if (row(i) >= tile.rows || column(j) >= tile.columns) continue;
        *reinterpret_cast<Pack<T, 2>*>(tile.first + row(i) * tile.stride + column(j)) =
            narrow<T>(Floats<2>{at(i, j), at(i, j + 1)});
      }
    }
  }

 private:
  static constexpr int kWarpTile = kTile / 2;
  static constexpr int kFragments = kWarpTile / 16;

  __device__ static int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
  __device__ static int first_row() { return threadIdx.x / (2 * kWarpSize) * kWarpTile; }
  __device__ static int first_column() { return threadIdx.x / kWarpSize % 2 * kWarpTile; }

  // 16 values of the outer dim by two packs of k: an mma's first operand, or two of its second
  // ones. Each of the four words comes from a block of 8 values by one pack. Their order spares
  // moving registers, as an operand's must be adjacent.
  template <bool kIsSecond, bool kAlongK>
  __device__ static uint4 fragment(StagedOperand<T, kAlongK> operand, int outer, int pack) {
    const auto outer_of = [&](int word) { return outer + 8 * (kIsSecond ? word / 2 : word % 2); };
    const auto pack_of = [&](int word) { return pack + (kIsSecond ? word % 2 : word / 2); };
    // For ldmatrix, each lane names one row of one block.
    const int block = lane() / 8, line = lane() % 8;
    uint4 words;
    if constexpr (kAlongK) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                   : "r"(shared_address(&operand.at(outer_of(block) + line, pack_of(block)))));
    } else if constexpr (sizeof(T) == 2) {
      asm volatile(
          "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
          : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
          : "r"(shared_address(&operand.at(8 * pack_of(block) + line, outer_of(block) / 8))));
    } else {
      // ldmatrix can't transpose 32-bit values.
      const auto word = [&](int i) {
        const uint4& four = operand.at(4 * pack_of(i) + lane() % 4, outer_of(i) / 4 + lane() / 16);
        return reinterpret_cast<const uint32_t*>(&four)[lane() / 4 % 4];
      };
      words = {word(0), word(1), word(2), word(3)};
    }
    return {rounded(words.x), rounded(words.y), rounded(words.z), rounded(words.w)};
  }

  // Left to themselves, the tensor cores would truncate a float32.
  __device__ static uint32_t rounded(uint32_t word) {
    if constexpr (std::is_same_v<T, float>) {
#if __CUDA_ARCH__ >= 900
      asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
#elif __CUDA_ARCH__ >= 800
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
#endif
    }
    return word;
  }

  Floats<4> sums_[kFragments][2 * kFragments] = {};
};

}  // namespace hotops::gemm::portable
