// The few operations that the steps write differently for a GPU. The host's versions serve tests,
// which run a step's items one after another.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "core/common/portability.h"

namespace hotops::tokenizer::gpu {

// The 64-bit type of CUDA's atomics.
using Atomic64 = unsigned long long;

#ifdef __CUDA_ARCH__
#define HOTOPS_GPU_OR_HOST(on_gpu, on_host) (on_gpu)
#else
#define HOTOPS_GPU_OR_HOST(on_gpu, on_host) (on_host)
#endif

// Each of these returns the old value.
HOTOPS_HOST_DEVICE Atomic64 atomic_add(Atomic64* to, Atomic64 value) {
  return HOTOPS_GPU_OR_HOST(atomicAdd(to, value), std::exchange(*to, *to + value));
}
HOTOPS_HOST_DEVICE Atomic64 atomic_min(Atomic64* to, Atomic64 value) {
  return HOTOPS_GPU_OR_HOST(atomicMin(to, value), std::exchange(*to, std::min(*to, value)));
}
HOTOPS_HOST_DEVICE Atomic64 atomic_max(Atomic64* to, Atomic64 value) {
  return HOTOPS_GPU_OR_HOST(atomicMax(to, value), std::exchange(*to, std::max(*to, value)));
}
HOTOPS_HOST_DEVICE uint32_t atomic_or(uint32_t* to, uint32_t value) {
  return HOTOPS_GPU_OR_HOST(atomicOr(to, value), std::exchange(*to, *to | value));
}
HOTOPS_HOST_DEVICE Atomic64 set_if_zero(Atomic64* to, Atomic64 value) {
  return HOTOPS_GPU_OR_HOST(atomicCAS(to, 0, value), std::exchange(*to, *to != 0 ? *to : value));
}

// Reads through the L1 cache, so it may miss what another thread of the launch has written.
HOTOPS_HOST_DEVICE Atomic64 load_maybe_stale(const Atomic64* from) {
  return HOTOPS_GPU_OR_HOST(__ldca(from), *from);
}

HOTOPS_HOST_DEVICE int count_bits(uint32_t bits) {
  return HOTOPS_GPU_OR_HOST(__popc(bits), std::popcount(bits));
}
HOTOPS_HOST_DEVICE int lowest_bit(uint32_t bits) {
  return HOTOPS_GPU_OR_HOST(__ffs(bits) - 1, std::countr_zero(bits));
}

#undef HOTOPS_GPU_OR_HOST

// How many of the sorted `values` are below `bound`.
HOTOPS_HOST_DEVICE int64_t count_below(const int64_t* values, int64_t count, int64_t bound) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = (low + count) >> 1;
    if (values[middle] < bound) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// A thread of the steps that read text takes one block of this many bytes.
inline constexpr int64_t kMaskBits = 32;

// One bit for each byte of a batch, and one for its end.
struct Mask {
  uint32_t* blocks;

  HOTOPS_HOST_DEVICE static int64_t block_of(int64_t position) { return position >> 5; }
  HOTOPS_HOST_DEVICE static uint32_t bit_of(int64_t position) { return 1U << (position & 31); }

  HOTOPS_HOST_DEVICE bool has(int64_t position) const {
    return (blocks[block_of(position)] & bit_of(position)) != 0;
  }

  HOTOPS_HOST_DEVICE void set(int64_t position) const {
    atomic_or(&blocks[block_of(position)], bit_of(position));
  }

  HOTOPS_HOST_DEVICE void set(int64_t begin, int64_t end) const {
    for (; begin < end; begin = (block_of(begin) + 1) * kMaskBits) {
      const uint32_t before_end = block_of(end) == block_of(begin) ? bit_of(end) - 1 : ~0U;
      atomic_or(&blocks[block_of(begin)], before_end & ~(bit_of(begin) - 1));
    }
  }

  // The first set bit in [begin, end), or else `end`.
  HOTOPS_HOST_DEVICE int64_t next(int64_t begin, int64_t end) const {
    for (; begin < end; begin = (block_of(begin) + 1) * kMaskBits) {
      const uint32_t bits = blocks[block_of(begin)] >> (begin & 31);
      if (bits != 0) return std::min(begin + lowest_bit(bits), end);
    }
    return end;
  }
};

}  // namespace hotops::tokenizer::gpu
