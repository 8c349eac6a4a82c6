#pragma once

#include <ATen/core/Tensor.h>

#include "ops/nn/copy_matrices.h"

namespace hotops::ops {

// The weight in autocast's dtype, ready once `copies` has run. As with autocast's own cache, the
// forward passes of one autocast region share a copy, so their graphs don't each keep one.
at::Tensor autocast_copy(const at::Tensor& weight, at::ScalarType type, MatrixCopies& copies);

}  // namespace hotops::ops
