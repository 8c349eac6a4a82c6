// Functions as accurate as a result of type T needs: the hardware's approximations are good to a
// few float32 ulp, which 16-bit results cannot show.
#pragma once

#include <limits>
#include <type_traits>

namespace hotops {

inline constexpr float kNegativeInfinity = -std::numeric_limits<float>::infinity();

// exp(x * factor)
template <class T>
__device__ __forceinline__ float exp_for(float x, float factor = 1.f) {
  if constexpr (std::is_same_v<T, float>) {
    return expf(x * factor);
  } else {
    constexpr float kLog2E = 1.4426950408889634f;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * (factor * kLog2E)));
    return x;
  }
}

template <class T>
__device__ __forceinline__ float reciprocal_for(float x) {
  if constexpr (std::is_same_v<T, float>) {
    return 1.f / x;
  } else {
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
    return x;
  }
}

}  // namespace hotops
