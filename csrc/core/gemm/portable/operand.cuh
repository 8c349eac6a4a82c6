// One step of a tile's operand in shared memory, and the copies that bring it there.
#pragma once

#include "core/common/async_copy.cuh"
#include "core/common/launch.cuh"

namespace hotops::gemm::portable {

// A tile has this many rows and columns, which are its operands' outer dims.
inline constexpr int kTile = 128;
// A step covers this many packs of 16 bytes along k.
inline constexpr int kStepPacks = 4;
inline constexpr int kOperandPacks = kTile * kStepPacks;

template <class T>
inline constexpr int kStepValues = kStepPacks* kPackSize<T>;

// Shared memory keeps the rows of global memory. They run along k if `kAlongK`, and else along the
// outer dim.
template <class T, bool kAlongK>
struct StagedOperand {
  static constexpr int kRows = kAlongK ? kTile : kStepValues<T>;
  static constexpr int kRowPacks = kOperandPacks / kRows;

  // The swizzle puts the rows that a warp reads together in different banks.
  __device__ static int place(int row, int pack) {
    const int swizzle = kAlongK ? row / 2 % 4 : sizeof(T) == 2 ? row % 8 : row % 4 * 2;
    return row * kRowPacks + (pack ^ swizzle);
  }

  __device__ const uint4& at(int row, int pack) const { return packs[place(row, pack)]; }

  const uint4* packs;
};

// What is left of a matrix from a tile's first value on. Zeros stand for all beyond it.
template <class T>
struct Window {
  const T* first;
  int64_t stride;
  int outer;
  int depth;
};

template <class T, bool kAlongK, int kThreads>
class OperandLoader {
 public:
  __device__ explicit OperandLoader(const Window<T>& window)
      : next_(window.first + row() * window.stride + pack() * kPackSize<T>),
        stride_(window.stride),
        rows_left_((kAlongK ? window.outer : window.depth) - row()),
        columns_left_((kAlongK ? window.depth : window.outer) - pack() * kPackSize<T>) {}

  __device__ void load_step(uint4* stage) {
#pragma unroll
    for (int down = 0; down < Staged::kRows; down += kThreads / Staged::kRowPacks) {
      copy_or_zero_async(shared_address(stage + Staged::place(row() + down, pack())),
                         next_ + down * stride_, down < rows_left_ && columns_left_ > 0);
    }
    next_ += kStepValues<T> * (kAlongK ? 1 : stride_);
    (kAlongK ? columns_left_ : rows_left_) -= kStepValues<T>;
  }

 private:
  using Staged = StagedOperand<T, kAlongK>;

  __device__ static int row() { return static_cast<int>(threadIdx.x / Staged::kRowPacks); }
  __device__ static int pack() { return static_cast<int>(threadIdx.x % Staged::kRowPacks); }

  const T* next_;
  int64_t stride_;
  int rows_left_;
  int columns_left_;
};

// A tile's place in the result, and how much of it exists.
template <class T>
struct ResultTile {
  T* first;
  int64_t stride;
  int rows;
  int columns;
};

}  // namespace hotops::gemm::portable
