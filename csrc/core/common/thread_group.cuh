// A thread group is the threads that work on one row. This file finds each thread's part of it.
// Whatever the width, the middle of the row moves in aligned packs, and the few values before and
// after them (the edges) go to one thread each. All matrices that a group accesses must have the
// same alignment.
#pragma once

#include "core/common/async_copy.cuh"
#include "core/common/row_plan.cuh"
#include "core/common/row_reduce.cuh"

namespace hotops {

// M columns: a pack, or a single value at an end of the row.
template <int M>
struct Position {
  int column;
  uint32_t slot;  // where a pack is staged; no other thread touches it
};

__device__ __forceinline__ int block_threads() { return blockDim.x * blockDim.y; }
__device__ __forceinline__ int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

// The shared memory of one staged matrix.
__device__ __forceinline__ int staged_bytes(const RowLayout& layout) {
  return layout.packs_per_thread * block_threads() * kSlotBytes;
}

// Which row a thread works on.
struct ThreadGroup {
  __device__ explicit ThreadGroup(const RowLayout& layout) {
    const unsigned row_block = layout.slices == 1 ? blockIdx.x : blockIdx.x / layout.slices;
    slice = blockIdx.x - row_block * layout.slices;
    first_row_of_block = int64_t{row_block} * blockDim.y;
    active = first_row_of_block + threadIdx.y < layout.rows;
    row = active ? first_row_of_block + threadIdx.y : layout.rows - 1;
    offset = row * layout.width;
  }

  // True in exactly one thread of each row.
  __device__ bool is_leader() const { return active && slice == 0 && threadIdx.x == 0; }

  int64_t first_row_of_block;
  int64_t row;
  int64_t offset;  // of the row in its matrix
  int slice;
  bool active;  // groups past the last row get no columns, but stay for the block's barriers
};

// A thread's part of the `length` values at `start`. Columns count from there.
template <int N>
class RowSpan {
 public:
  template <class T>
  __device__ RowSpan(const RowLayout& layout, const ThreadGroup& group, const T* start,
                     int length) {
    if (!group.active) length = 0;
    const int head =
        min(static_cast<int>(-(reinterpret_cast<uintptr_t>(start) / sizeof(T)) % N), length);
    const int middle = (length - head) & -N;
    const int slice_columns = layout.packs_per_thread * blockDim.x * N;
    const int lane = threadIdx.x;
    first_ = {head + group.slice * slice_columns + lane * N,
              shared_address(dynamic_shared_memory()) + thread_in_block() * kSlotBytes};
    end_ = head + min(middle, (group.slice + 1) * slice_columns);
    edge_ = lane < head ? lane : lane + middle;
    has_edge_ = group.slice == 0 && edge_ < length;
  }

  __device__ bool has_edge() const { return has_edge_; }
  __device__ Position<1> edge() const { return {edge_}; }

  __device__ int end() const { return end_; }  // of the slice's packs
  __device__ bool has(Position<N> at) const { return at.column < end_; }
  __device__ Position<N> pack(int index) const { return after(first_, index); }

  __device__ static Position<N> after(Position<N> at, int packs) {
    return {at.column + packs * static_cast<int>(blockDim.x) * N,
            at.slot + packs * block_threads() * kSlotBytes};
  }

  template <class Body>
  __device__ void for_each_pack(const Body& body) const {
#pragma unroll 1
    for (Position<N> at = first_; has(at); at = after(at, 1)) body(at);
  }

  // `body` takes a Position of either size.
  template <class Body>
  __device__ void for_each(const Body& body) const {
    for_each_pack(body);
    if (has_edge()) body(edge());
  }

 private:
  Position<N> first_;
  int end_;
  int edge_;
  bool has_edge_;
};

// A span's values, for several passes over them. Construction starts the copy; call
// await_copies<0>() before the first read.
template <class T, int N, bool kStaged>
class RowReader {
 public:
  // `slot_offset` is the shared memory that the block's earlier readers took.
  __device__ RowReader(const RowSpan<N>& span, const T* start, int slot_offset = 0)
      : start_(start), slot_offset_(slot_offset) {
    if constexpr (kStaged) {
      span.for_each_pack(
          [&](Position<N> at) { copy_async<N>(at.slot + slot_offset, start + at.column); });
      commit_copies();
    }
    if (span.has_edge()) edge_ = start[span.edge().column];
  }

  __device__ Pack<T, 1> raw(Position<1> /*at*/) const { return {edge_}; }

  __device__ Pack<T, N> raw(Position<N> at) const {
    return kStaged ? read_slot<N, T>(at.slot + slot_offset_) : read_pack<N>(start_ + at.column);
  }

  template <int M>
  __device__ Floats<M> operator[](Position<M> at) const {
    return widen(raw(at));
  }

  // Writes make(position) to `row`, whose values this then reads.
  template <class Make>
  __device__ void replace(const RowSpan<N>& span, T* row, const Make& make) {
    span.for_each([&]<int M>(Position<M> at) {
      const Pack<T, M> pack = narrow<T>(make(at));
      write_pack(row + at.column, pack);
      if constexpr (M == 1) {
        edge_ = pack[0];
      } else if constexpr (kStaged) {
        write_slot(at.slot + slot_offset_, pack);
      }
    });
    start_ = row;
  }

  // The largest value of the whole row.
  __device__ float max(const RowSpan<N>& span, RowReducer& reducer) const {
    float top = kNegativeInfinity;
    span.for_each([&](auto at) { top = fmaxf(top, max_of(raw(at))); });
    return reducer.reduce<Max>(top);
  }

 private:
  const T* start_;
  int slot_offset_;
  T edge_{};
};

}  // namespace hotops
