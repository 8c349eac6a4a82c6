#pragma once

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops {

inline constexpr int kScaleRowsMultiple = 8;

// output = input * factors[row], in float32 and rounded once. `width` is a multiple of the above.
// The two types are the same, or one is float32.
void scale_rows_cuda(ConstBuffer input, const float* factors, int64_t rows, int64_t width,
                     Buffer output, Stream stream);

}  // namespace hotops
