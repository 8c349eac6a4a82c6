// Copies from global to shared memory that hold no registers while they are in flight. Before
// compute capability 8.0 they are ordinary copies.
#pragma once

#include "core/common/pack.cuh"

namespace hotops {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ std::byte* dynamic_shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<std::byte*>(dynamic_shared);
}

// Starts copying the aligned pack at `column`. Nothing past `width` is read, but a pack that
// overhangs the row's start brings along what precedes the row, for the reader to mask.
template <class T, int N>
__device__ __forceinline__ void copy_async(Pack<T, N>* slot, const T* row, int column, int width) {
#if __CUDA_ARCH__ >= 800
  const int bytes = min(width - column, N) * static_cast<int>(sizeof(T));
  if constexpr (sizeof(*slot) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(slot)),
                 "l"(row + column), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(slot)),
                 "l"(row + column), "r"(bytes)
                 : "memory");
  }
#else
  write_pack(slot, narrow<T>(load<N>(row, column, width)));
#endif
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the newest `kPending`.
template <int kPending>
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

}  // namespace hotops
