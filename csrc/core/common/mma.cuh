// The tensor-core instruction that every supported GPU has, in which a warp multiplies fragments
// that it holds in registers.
#pragma once

#include "core/common/pack.cuh"

namespace hotops {

// sums + A B^T, for 16 rows of A and 8 of B, each of 32 bytes. T is the operands' type, and float
// stands for TF32. All but __half need compute capability 8.0.
//
// Lane 4g + t holds word t of a row's 16 bytes. `a` has those of rows g and g + 8 in the first half
// of the rows, and then in the second. `b` has those of row g in both halves. `sums` has columns 2t
// and 2t + 1 of row g, and then of row g + 8.
template <class T>
__device__ __forceinline__ Floats<4> multiply_add(const uint4& a, uint2 b, Floats<4> sums) {
#define HOTOPS_MMA(instructions)                                   \
  asm(instructions                                                 \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
#if __CUDA_ARCH__ >= 800
#define HOTOPS_WHOLE_MMA(shape, type)                                \
  HOTOPS_MMA("mma.sync.aligned." shape ".row.col.f32." type "." type \
             ".f32"                                                  \
             " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};")
  if constexpr (std::is_same_v<T, float>) {
    HOTOPS_WHOLE_MMA("m16n8k8", "tf32");
  } else if constexpr (std::is_same_v<T, __half>) {
    HOTOPS_WHOLE_MMA("m16n8k16", "f16");
  } else {
    HOTOPS_WHOLE_MMA("m16n8k16", "bf16");
  }
#undef HOTOPS_WHOLE_MMA
#else
  if constexpr (!std::is_same_v<T, __half>) __trap();
  HOTOPS_MMA(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};\n"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};");
#endif
#undef HOTOPS_MMA
  return sums;
}

}  // namespace hotops
