// A warpgroup's asynchronous matmul of 64 x 16 by 16 x N values in shared memory.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace hotops::gemm::ptx {

// An operand is stored in panels: rows of 64 values, with the 128-byte swizzle.
inline constexpr int kPanelWidth = 64;
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kSquarePanelBytes = kPanelWidth * kPanelRowBytes;

// A K-major operand is one panel, with a row for each m or n. Any other has a square panel for each
// 64 of those, with a row for each k. Adding bytes / 16 to a descriptor moves its start.
__device__ __forceinline__ uint32_t operand_descriptor(uint32_t address) {
  constexpr uint32_t kToNextPanel = (kSquarePanelBytes / 16) << 16;
  return kToNextPanel | (address & 0x3ffff) / 16;
}

// Adds the upper half, which is the same for all operands.
__device__ __forceinline__ uint64_t whole_descriptor(uint32_t descriptor) {
  constexpr uint32_t kSwizzle128 = 1 << 30;
  constexpr uint32_t kToNextEightRows = 8 * kPanelRowBytes / 16;
  uint64_t whole = 0;
  asm("mov.b64 %0, {%1, %2};" : "=l"(whole) : "r"(descriptor), "r"(kSwizzle128 | kToNextEightRows));
  return whole;
}

__device__ __forceinline__ void begin_wgmmas() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_wgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void await_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving reads and writes of the accumulators across this point.
template <int N>
__device__ __forceinline__ void pin(float (&sums)[N]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// The instruction names each accumulator, and asm takes only literals.
// clang-format off
#define HOTOPS_TEN(t) \
  "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define HOTOPS_NINETY HOTOPS_TEN() HOTOPS_TEN(1) HOTOPS_TEN(2) HOTOPS_TEN(3) HOTOPS_TEN(4) \
  HOTOPS_TEN(5) HOTOPS_TEN(6) HOTOPS_TEN(7) HOTOPS_TEN(8)
#define HOTOPS_SUMS4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define HOTOPS_SUMS16(i) HOTOPS_SUMS4(i), HOTOPS_SUMS4(i + 4), HOTOPS_SUMS4(i + 8), HOTOPS_SUMS4(i + 12)
#define HOTOPS_SUMS32(i) HOTOPS_SUMS16(i), HOTOPS_SUMS16(i + 16)
#define HOTOPS_INPUTS \
  "l"(whole_descriptor(a)), "l"(whole_descriptor(b)), "n"(int{!kAIsKMajor}), "n"(int{!kBIsKMajor})
#define HOTOPS_WGMMA(type)                                                                        \
  if constexpr (N == 96) {                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n192k16.f32." type "." type " {" HOTOPS_NINETY  \
                 "%90,%91,%92,%93,%94,%95}, %96, %97, 1, 1, 1, %98, %99;"                         \
                 : HOTOPS_SUMS32(0), HOTOPS_SUMS32(32), HOTOPS_SUMS32(64) : HOTOPS_INPUTS);       \
  } else {                                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" HOTOPS_NINETY  \
                 HOTOPS_TEN(9) HOTOPS_TEN(10) HOTOPS_TEN(11)                                      \
                 "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, 1, 1, 1, %130, %131;"     \
                 : HOTOPS_SUMS32(0), HOTOPS_SUMS32(32), HOTOPS_SUMS32(64), HOTOPS_SUMS32(96)      \
                 : HOTOPS_INPUTS);                                                                \
  }
// clang-format on

// sums += a b, for 2N columns.
template <class T, bool kAIsKMajor, bool kBIsKMajor, int N>
__device__ __forceinline__ void wgmma(float (&sums)[N], uint32_t a, uint32_t b) {
  static_assert(N == 96 || N == 128);
  if constexpr (std::is_same_v<T, __half>) {
    HOTOPS_WGMMA("f16")
  } else {
    HOTOPS_WGMMA("bf16")
  }
}

#undef HOTOPS_TEN
#undef HOTOPS_NINETY
#undef HOTOPS_SUMS4
#undef HOTOPS_SUMS16
#undef HOTOPS_SUMS32
#undef HOTOPS_INPUTS
#undef HOTOPS_WGMMA

}  // namespace hotops::gemm::ptx
