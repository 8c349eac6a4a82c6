// Copies between global memory, shared memory and registers.
#pragma once

#include <cuda.h>

#include "core/common/pack.cuh"

namespace hotops::gemm::ptx {

// Copies the map's box at these coordinates, and counts its bytes at the barrier.
__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, int4 at,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier)
      : "memory");
}

// The same, into both blocks of the cluster.
__device__ __forceinline__ void multicast_box(uint32_t to, const CUtensorMap& map, int4 at,
                                              uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(uint16_t{0b11})
      : "memory");
}

// The next two are predicated, not branched around. Where ptxas suspects that a warp has diverged,
// it stops using the uniform registers in the whole tile loop, and then spills.

__device__ __forceinline__ void load_if(bool does, uint4& pack, const void* from) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, "
      "%2, %3}, [%4];\n}"
      : "+r"(pack.x), "+r"(pack.y), "+r"(pack.z), "+r"(pack.w)
      : "l"(from), "r"(int{does}));
}

template <class Pack>
__device__ __forceinline__ void store_if(bool does, void* to, const Pack& pack) {
  const auto bits = same_bits<uint4>(pack);
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p st.global.v4.b32 [%4], {%0, %1, %2, %3};\n}" ::
          "r"(bits.x),
      "r"(bits.y), "r"(bits.z), "r"(bits.w), "l"(to), "r"(int{does}));
}

// A warp stores four 8 x 8 matrices of 16-bit values. Lane 8i + r names row r of matrix i.
__device__ __forceinline__ void store_matrices(uint32_t row, const uint32_t* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

}  // namespace hotops::gemm::ptx
