// The transposed operands of the backward pass, made from the FP8 rows of fp8_rows.h.
#pragma once

#include <span>
#include <utility>

#include "ops/nn/fp8_rows.h"

namespace hotops::ops {

// The transpose of these matrices, one below the other. Its rows all have the same scale. The
// height of each matrix but the last is a multiple of 16.
Fp8Matrix fp8_transposed(std::span<const Fp8Matrix> matrices);

// The transposes of two matrices of equal height, with one scale each and zeros at the rows' ends.
// They serve only for their product: a row's scale may have moved from one matrix to the other.
std::pair<Fp8Matrix, Fp8Matrix> fp8_transposed_pair(const Fp8Matrix& a, const Fp8Matrix& b);

}  // namespace hotops::ops
