// Dropout as a pure function of a seed and each value's index. No mask is stored: the backward
// pass is the same function of the gradient.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/common/buffer.h"
#include "core/common/philox.h"

namespace hotops::nn {

// One Philox call decides eight values, with 16 bits each.
class DropoutRule {
 public:
  static constexpr int kGroup = 8;

  explicit DropoutRule(double probability)
      : threshold_(static_cast<uint32_t>(std::min(std::lround(probability * 0x1p16), 0xffffL))
                   << 16),
        scale_(probability < 1 ? static_cast<float>(1 / (1 - probability)) : 0.F) {}

  // What multiplies value `index` of a group, given philox(seed, the group's number).
  HOTOPS_HOST_DEVICE float factor(const PhiloxBits& bits, int index) const {
    const uint32_t word = bits.words[index / 2];
    return (index % 2 == 0 ? word << 16 : word) >= threshold_ ? scale_ : 0.F;
  }

 private:
  uint32_t threshold_;  // in the upper half, where a comparison ignores the other value's bits
  float scale_;
};

void dropout_cpu(const float* input, float* output, int64_t count, double probability, int64_t seed,
                 int threads);

// `addend`, which may be absent, is added to the result.
void dropout_cuda(ConstBuffer input, ConstBuffer addend, Buffer output, int64_t count,
                  double probability, const int64_t* seed, Stream stream);

}  // namespace hotops::nn
