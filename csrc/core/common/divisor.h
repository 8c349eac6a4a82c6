#pragma once

#include <cstdint>

#include "core/common/portability.h"

namespace hotops {

// Exact division of any 64-bit value by a fixed one from 1 to 2^63, through its reciprocal. A GPU
// has no integer divider, and its 64-bit % is a subroutine.
class Divisor {
 public:
  Divisor() = default;
  HOTOPS_HOST_DEVICE explicit Divisor(uint64_t value)
      : value_(value), reciprocal_(~uint64_t{0} / value) {}

  HOTOPS_HOST_DEVICE uint64_t quotient(uint64_t dividend) const {
    const uint64_t estimate = estimate_quotient(dividend);
    return estimate + (dividend - estimate * value_ >= value_ ? 1 : 0);
  }

  HOTOPS_HOST_DEVICE uint64_t remainder(uint64_t dividend) const {
    const uint64_t rest = dividend - estimate_quotient(dividend) * value_;
    return rest >= value_ ? rest - value_ : rest;
  }

  // Whether the 32-bit forms below apply. They need twice the value to fit in 32 bits.
  HOTOPS_HOST_DEVICE bool is_narrow() const { return value_ <= uint64_t{1} << 31; }

  // The remainder for a divisor that is narrow. On a GPU it takes half as many instructions.
  HOTOPS_HOST_DEVICE uint32_t narrow_remainder(uint64_t dividend) const {
    const auto value = static_cast<uint32_t>(value_);
    const uint32_t rest = static_cast<uint32_t>(dividend) -
                          static_cast<uint32_t>(estimate_quotient(dividend)) * value;
    const uint32_t reduced = rest - value;  // wraps to a larger number if rest is the remainder
    return reduced < rest ? reduced : rest;
  }

  // The quotient of a 32-bit dividend by a narrow value, in a third of the instructions.
  HOTOPS_HOST_DEVICE uint32_t narrow_quotient(uint32_t dividend) const {
    const auto value = static_cast<uint32_t>(value_);
#ifdef __CUDA_ARCH__
    const uint32_t estimate = __umulhi(dividend, reciprocal_ >> 32);
#else
    const auto estimate = static_cast<uint32_t>(dividend * (reciprocal_ >> 32) >> 32);
#endif
    return estimate + (dividend - estimate * value >= value ? 1 : 0);
  }

 private:
  // The reciprocal is at most 1 below 2^64 / value, so this is the quotient or one less.
  HOTOPS_HOST_DEVICE uint64_t estimate_quotient(uint64_t dividend) const {
#ifdef __CUDA_ARCH__
    return __umul64hi(dividend, reciprocal_);
#else
    return static_cast<uint64_t>(static_cast<__uint128_t>(dividend) * reciprocal_ >> 64);
#endif
  }

  uint64_t value_;
  uint64_t reciprocal_;
};

}  // namespace hotops
