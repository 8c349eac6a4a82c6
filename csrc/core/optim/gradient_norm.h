// The 2-norm of many tensors together: the sum of squares of each chunk, and then of the chunks.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <span>

#include "core/common/portability.h"
#include "core/optim/precision.h"

namespace hotops::optim {

inline constexpr int64_t kSquaresChunk = 16384;

struct Gradient {
  const void* values;
  int64_t count;
};

// Infinite if the sum overflows float32, in which a gradient is squared for its second moment.
HOTOPS_HOST_DEVICE double norm_from(double squares) {
  return squares > FLT_MAX ? HUGE_VAL : sqrt(squares);
}

// Writes a sum for each chunk of each gradient. The values are first divided by `scale`, which may
// be absent.
void chunk_squares_cuda(std::span<const Gradient> gradients, Precision precision,
                        const float* scale, double* sums, Stream stream);

void root_of_sum_cuda(const double* sums, int64_t count, double* root, Stream stream);

}  // namespace hotops::optim
