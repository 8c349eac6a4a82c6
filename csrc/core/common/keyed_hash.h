#pragma once

#include <cstdint>

#include "core/common/portability.h"

namespace hotops {

// SplitMix64's output function, on the sum of a key and a multiple of the value. With either
// argument fixed, no two values of the other give the same result.
HOTOPS_HOST_DEVICE uint64_t keyed_hash(uint64_t key, uint64_t value) {
  uint64_t bits = key + (value + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

}  // namespace hotops
