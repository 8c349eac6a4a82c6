// The sum of a float32 vector, in a fixed order. ATen's takes up to 12 µs over a loss's rows, as it
// gives even 65,000 values to one block.
#pragma once

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops {

// The vector is not empty.
void vector_sum_cuda(const float* values, int64_t count, float* sum, const AllocateFloats& allocate,
                     Stream stream);

}  // namespace hotops
