// Sums down the columns of a matrix, in float32 and in a fixed order.
#pragma once

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops {

// The matrix is not empty. `sums` may have any type.
void column_sums_cuda(ConstBuffer matrix, int64_t rows, int64_t width, Buffer sums,
                      const AllocateFloats& allocate, Stream stream);

// The last step of such sums, for one vector or two. partials: [rows, vectors, width]. A vector
// that is absent is skipped, and its partials are not read.
void sum_partials_cuda(const float* partials, int rows, int vectors, int64_t width, Buffer first,
                       Buffer second, Stream stream);

}  // namespace hotops
