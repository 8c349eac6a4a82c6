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

// A pack is staged in a slot of this size, named by its shared address.
inline constexpr int kSlotBytes = 16;

template <int N, class T>
__device__ __forceinline__ void copy_async(uint32_t slot, const T* aligned) {
#if __CUDA_ARCH__ >= 800
  // Nothing is read twice, yet on an H100 the path through L1 (.ca) is 3 to 7% faster than .cg.
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(slot), "l"(aligned),
               "n"(sizeof(T) * N)
               : "memory");
#else
  *static_cast<PackBits<T, N>*>(__cvta_shared_to_generic(slot)) =
      same_bits<PackBits<T, N> >(read_pack<N>(aligned));
#endif
}

// Copies 16 bytes past L1, or writes zeros and reads nothing.
__device__ __forceinline__ void copy_or_zero_async(uint32_t slot, const void* aligned,
                                                   bool exists) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(slot), "l"(aligned),
               "r"(exists ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(__cvta_shared_to_generic(slot)) =
      exists ? __ldg(static_cast<const uint4*>(aligned)) : uint4{};
#endif
}

template <int N, class T>
__device__ __forceinline__ Pack<T, N> read_slot(uint32_t slot) {
  return read_pack<N>(static_cast<const T*>(__cvta_shared_to_generic(slot)));
}

template <class T, int N>
__device__ __forceinline__ void write_slot(uint32_t slot, const Pack<T, N>& pack) {
  *static_cast<PackBits<T, N>*>(__cvta_shared_to_generic(slot)) = same_bits<PackBits<T, N> >(pack);
}

// Where a value lies in the four bytes that copy_value_async() moves for it.
template <class T>
__device__ __forceinline__ int offset_in_word(const T* value) {
  return sizeof(T) < 4 ? reinterpret_cast<uintptr_t>(value) & 2 : 0;
}

// Copies one value of 2, 4 or 8 bytes. A smaller value comes with the rest of its four bytes, which
// may lie past the array's end: so it is copied by itself if it `may_be_last`.
template <class T>
__device__ __forceinline__ void copy_value_async(uint32_t slot, const T* value,
                                                 [[maybe_unused]] bool may_be_last = false) {
  const int offset = offset_in_word(value);
#if __CUDA_ARCH__ >= 800
  if (sizeof(T) >= 4 || !may_be_last) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(slot),
                 "l"(reinterpret_cast<const std::byte*>(value) - offset),
                 "n"(sizeof(T) < 4 ? 4 : sizeof(T))
                 : "memory");
    return;
  }
#endif
  *static_cast<T*>(__cvta_shared_to_generic(slot + offset)) = *value;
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
