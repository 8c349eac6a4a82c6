// Exact search among float32 vectors, by comparing with all of them (a "flat" index).
//
// A fast pass multiplies 16-bit copies of the vectors, which puts each distance between two bounds.
// Only the vectors that those bounds can't rule out are compared exactly. So the results depend on
// neither the fast pass nor the device.
#pragma once

#include <algorithm>

#include "core/pq/arithmetic.h"

namespace hotops::pq {

// Beyond this, float32 sums are too coarse for the bounds.
inline constexpr int64_t kMaxFlatWidth = 1 << 20;

// [count, width]
struct Vectors {
  const float* data;
  int64_t count;
  int width;

  HOTOPS_HOST_DEVICE const float* operator[](int64_t row) const { return data + row * width; }
};

// No distance between vectors of values up to this magnitude overflows.
inline double largest_flat_value(int64_t width) {
  return std::sqrt(double{std::numeric_limits<float>::max()} / static_cast<double>(width)) / 4;
}

// A float is at most `value` exactly if it is at most this.
inline float float_at_most(double value) {
  const auto nearest =
      static_cast<float>(std::min<double>(value, std::numeric_limits<float>::max()));
  return nearest > value ? std::nextafter(nearest, -kInfinity) : nearest;
}

// Distances sort like their bits, so one key orders by distance and then by index.
HOTOPS_HOST_DEVICE uint64_t nearness_key(float distance, uint32_t vector) {
  return uint64_t{bits_of(distance)} << 32 | vector;
}

// A row and a vector as one number, which sorts by row and then by vector.
inline constexpr int64_t kPairsOfARow = int64_t{1} << 32;
HOTOPS_HOST_DEVICE int64_t pair_key(int64_t row, int64_t vector) {
  return row * kPairsOfARow + vector;
}
HOTOPS_HOST_DEVICE int row_of_pair(int64_t key) { return static_cast<int>(key >> 32); }
HOTOPS_HOST_DEVICE int vector_of_pair(int64_t key) { return static_cast<int>(key); }

// Both vectors are first moved by the same origin, to x and v, and then rounded. With
// estimate = |x|^2 + |v|^2 - 2 rounded(x).rounded(v), their float32 distance lies within
// share * (|x|^2 + |v|^2) + slack of the estimate.
struct DistanceError {
  float share;
  float slack;

  // Rounding moves a vector by at most `rounding` times its length.
  static DistanceError of(int64_t width, double rounding) {
    const auto terms = static_cast<double>(width + 16);
    // The second term covers the float32 sums, even if tensor cores truncate them. The slack covers
    // underflow, even if it flushes to zero.
    return {static_cast<float>(2.01 * rounding * (1 + rounding) + terms * 0x1p-21),
            static_cast<float>(terms * 0x1p-123)};
  }
};

}  // namespace hotops::pq
