// One launch over many tensors. Their addresses travel in the kernel's arguments, so nothing is
// copied to the device beforehand, and a CUDA graph records them.
#pragma once

#include <span>

#include "core/common/launch.cuh"
#include "core/common/pack.cuh"

namespace hotops::optim {

// Each block takes one chunk of one tensor. A `Tensor` has a `count` of values.
template <class Tensor>
struct TensorTable {
  static constexpr int kCapacity = 128;

  // The index of this block's tensor.
  __device__ int find() const {
    int index = 0;
#pragma unroll
    for (int stride = kCapacity / 2; stride > 0; stride /= 2) {
      if (first_blocks[index + stride] <= blockIdx.x) index += stride;
    }
    return index;
  }

  int size;
  unsigned blocks;
  unsigned first_blocks[kCapacity];  // past `size`, they equal `blocks`
  Tensor tensors[kCapacity];
};

// Calls body(table) on tables that hold all the tensors, in their order.
template <class Tensor, class Body>
void for_each_table(std::span<const Tensor> tensors, int64_t chunk, const Body& body) {
  TensorTable<Tensor> table{};
  for (; !tensors.empty(); tensors = tensors.subspan(table.size)) {
    table.size = static_cast<int>(std::min<size_t>(tensors.size(), table.kCapacity));
    int64_t blocks = 0;
    for (int i = 0; i < table.kCapacity; ++i) {
      table.first_blocks[i] = static_cast<unsigned>(blocks);
      if (i >= table.size) continue;
      table.tensors[i] = tensors[i];
      blocks += ceil_div(tensors[i].count, chunk);
    }
    table.blocks = grid_extent(blocks);
    body(table);
  }
}

template <class... Types>
__device__ __forceinline__ bool are_aligned(const Types*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % kBufferAlignment == 0;
}

// For the end of a tensor, and for a slice of a flat buffer, which may start anywhere. Values from
// `count` on read as 0.
template <int N, class T>
__device__ __forceinline__ Pack<T, N> read_singly(const T* values, int count) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack[i] = i < count ? values[i] : T(0.f);
  return pack;
}

template <class T, int N>
__device__ __forceinline__ void write_singly(T* values, const Pack<T, N>& pack, int count) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < count) values[i] = pack[i];
  }
}

}  // namespace hotops::optim
