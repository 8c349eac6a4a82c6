// Stochastic rounding: up or down to a 16-bit value, so that the expected value is exact. Updates
// that are smaller than the spacing between such values then add up.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops::optim {

// Returns a value that `type` holds exactly. Uses the low 16 of `random_bits`.
HOTOPS_HOST_DEVICE float round_stochastically(float value, DType type, uint32_t random_bits) {
  const uint32_t noise = random_bits & 0xffffU;
  if (type == DType::kFloat32 || !std::isfinite(value)) return value;
  if (type == DType::kFloat16 && fabsf(value) < 0x1p-14F) {
    // Subnormal values are evenly spaced.
    const float steps = fabsf(value) * 0x1p24F;
    const float below = floorf(steps);
    const bool rounds_up = static_cast<float>(noise) * 0x1p-16F < steps - below;
    return copysignf((rounds_up ? below + 1.F : below) * 0x1p-24F, value);
  }
  // Noise in the bits that `type` lacks carries into the others with the right probability.
  const uint32_t dropped = type == DType::kFloat16 ? 0x1fffU : 0xffffU;
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  bits = (bits + (noise & dropped)) & ~dropped;
  memcpy(&value, &bits, sizeof(bits));
  return value;
}

}  // namespace hotops::optim
