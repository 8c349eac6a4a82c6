// Arithmetic that gives the same bits on CPU and GPU: every multiply and every add is rounded.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "core/common/portability.h"

namespace hotops::pq {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A multiplication that is never fused into an FMA. Host code is compiled without FMA contraction.
HOTOPS_HOST_DEVICE float product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

HOTOPS_HOST_DEVICE double product(double a, double b) {
#ifdef __CUDA_ARCH__
  return __dmul_rn(a, b);
#else
  return a * b;
#endif
}

HOTOPS_HOST_DEVICE float squared_difference(float a, float b) { return product(a - b, a - b); }

// Distances are never negative, so comparing their bits as integers gives the same order.
HOTOPS_HOST_DEVICE uint32_t bits_of(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

HOTOPS_HOST_DEVICE float from_bits(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

}  // namespace hotops::pq
