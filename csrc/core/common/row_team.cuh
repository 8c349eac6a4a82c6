// A thread's share of a row. Packs sit at aligned addresses whatever the width, so the first and
// last pack of a row may overhang it. Matrices that share a team must be equally aligned.
#pragma once

#include <climits>

#include "core/common/async_copy.cuh"
#include "core/common/row_plan.cuh"
#include "core/common/team_reduce.cuh"

namespace hotops {

struct PackPosition {
  int column;
  int slot;  // where the pack is staged; no other thread touches it
};

__device__ __forceinline__ int block_threads() { return blockDim.x * blockDim.y; }
__device__ __forceinline__ int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

template <int N>
class RowTeam {
 public:
  template <class T>
  __device__ RowTeam(const RowLayout& layout, const T* matrix) {
    const unsigned group = layout.slices == 1 ? blockIdx.x : blockIdx.x / layout.slices;
    const int slice = blockIdx.x - group * layout.slices;
    first_row_of_block = int64_t{group} * blockDim.y;
    // Teams past the last row get no packs, but stay for the block's barriers.
    const bool active = first_row_of_block + threadIdx.y < layout.rows;
    row = active ? first_row_of_block + threadIdx.y : layout.rows - 1;
    offset = row * layout.width;
    leads = active && slice == 0 && threadIdx.x == 0;

    const int overhang = reinterpret_cast<uintptr_t>(matrix + offset) / sizeof(T) % N;
    const int slice_columns = layout.packs_per_thread * blockDim.x * N;
    slice_begin = slice * slice_columns - overhang;
    slice_end = active ? min(slice_begin + slice_columns, layout.width) : INT_MIN;
    staged_packs = layout.packs_per_thread * block_threads();
  }

  __device__ PackPosition position(int pack) const {
    return {slice_begin + static_cast<int>(pack * blockDim.x + threadIdx.x) * N,
            pack * block_threads() + thread_in_block()};
  }

  // Calls body(position) for this thread's packs that start before column `end`.
  template <class Body>
  __device__ void for_each_pack(int end, const Body& body) const {
    end = min(end, slice_end);
#pragma unroll 1
    for (PackPosition at = position(0); at.column < end;
         at.column += blockDim.x * N, at.slot += block_threads()) {
      body(at);
    }
  }

  int64_t first_row_of_block;
  int64_t row;
  int64_t offset;  // of the row in its matrix
  bool leads;      // true in one thread a row
  int slice_begin;
  int slice_end;
  int staged_packs;  // of one matrix, in the whole block
};

// The first `width` columns of the team's row, for several passes over them. Construction starts
// the copy; call await_copies<0>() before the first read.
template <class T, int N, bool kStaged>
class RowReader {
 public:
  // `matrices_before` counts the block's other readers of the same type.
  __device__ RowReader(const RowTeam<N>& team, const T* matrix, int width, int matrices_before = 0)
      : row_(matrix + team.offset),
        slots_(reinterpret_cast<Pack<T, N>*>(dynamic_shared_memory()) +
               matrices_before * team.staged_packs),
        width_(width) {
    if constexpr (kStaged) {
      team.for_each_pack(
          width, [&](PackPosition at) { copy_async(slots_ + at.slot, row_, at.column, width); });
      commit_copies();
    }
  }

  // Values outside the row are arbitrary.
  __device__ Floats<N> unmasked(PackPosition at) const {
    if constexpr (kStaged) return widen(read_pack<T, N>(slots_ + at.slot));
    return load<N>(row_, at.column, width_);
  }

  __device__ Floats<N> read(PackPosition at, float outside) const {
    return masked(unmasked(at), at.column, width_, outside);
  }

 private:
  const T* row_;
  Pack<T, N>* slots_;
  int width_;
};

template <class Op, int N>
__device__ __forceinline__ float accumulate(float total, const Floats<N>& values) {
#pragma unroll
  for (int i = 0; i < N; ++i) total = Op::combine(total, values[i]);
  return total;
}

}  // namespace hotops
