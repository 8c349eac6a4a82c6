// The arithmetic on which CPU and GPU agree to the bit: every product and every sum is rounded.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "core/common/portability.h"

namespace hotops::pq {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A product that is never fused into the sum that follows it. Host code is built without fusing.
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

// Distances are never negative, so their bits sort as they do.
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
