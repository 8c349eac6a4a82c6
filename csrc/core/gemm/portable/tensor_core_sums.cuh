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
        rows[i] = fragment(a, first_row() + 16 * i, pack);
        columns[i] = fragment(b, first_column() + 16 * i, pack);
      }
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
#pragma unroll
        for (int j = 0; j < 2 * kFragments; ++j) {
          const uint4& both = columns[j / 2];
          const uint2 half = j % 2 == 0 ? uint2{both.x, both.z} : uint2{both.y, both.w};
          sums_[i][j] = multiply_add<T>(rows[i], half, sums_[i][j]);
        }
      }
    }
  }

  __device__ void store(const ResultTile<T>& tile) const {
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int row = first_row() + 8 * i + lane() / 4;
#pragma unroll
      for (int j = 0; j < 2 * kFragments; ++j) {
        const int column = first_column() + 8 * j + lane() % 4 * 2;
        const Floats<4>& sums = sums_[i / 2][j];
        if (row >= tile.rows || column >= tile.columns) continue;
        *reinterpret_cast<Pack<T, 2>*>(tile.first + row * tile.stride + column) =
            narrow<T>(Floats<2>{sums[i % 2 * 2], sums[i % 2 * 2 + 1]});
      }
    }
  }

 private:
  static constexpr int kWarpTile = kTile / 2;
  static constexpr int kFragments = kWarpTile / 16;

  __device__ static int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
  __device__ static int first_row() { return threadIdx.x / (2 * kWarpSize) * kWarpTile; }
  __device__ static int first_column() { return threadIdx.x / kWarpSize % 2 * kWarpTile; }

  // 16 values of the outer dim by two packs of k, laid out as an mma's first operand.
  template <bool kAlongK>
  __device__ static uint4 fragment(StagedOperand<T, kAlongK> operand, int outer, int pack) {
    uint4 words;
    if constexpr (kAlongK) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                   : "r"(shared_address(&operand.at(outer + lane() % 16, pack + lane() / 16))));
    } else if constexpr (sizeof(T) == 2) {
      const int k = 8 * (pack + lane() / 16) + lane() % 8;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                   : "r"(shared_address(&operand.at(k, outer / 8 + lane() / 8 % 2))));
    } else {
      // ldmatrix can't transpose 32-bit values.
      const auto word = [&](int i) {
        const uint4& four =
            operand.at(4 * (pack + i / 2) + lane() % 4, outer / 4 + i % 2 * 2 + lane() / 16);
        return reinterpret_cast<const uint32_t*>(&four)[lane() / 4 % 4];
      };
      words = {word(0), word(1), word(2), word(3)};
    }
    return {rounded(words.x), rounded(words.y), rounded(words.z), rounded(words.w)};
  }

  // Left to themselves, the tensor cores would truncate a float32.
  __device__ static uint32_t rounded(uint32_t word) {
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<T, float>) {
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
    }
#endif
    return word;
  }

  Floats<4> sums_[kFragments][2 * kFragments] = {};
};

}  // namespace hotops::gemm::portable
