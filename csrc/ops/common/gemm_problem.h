// From tensors to the problems of core/gemm/gemm.h.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/gemm/gemm.h"

namespace hotops::ops {

// An undefined tensor gives absent rows, and a vector one row.
StridedRows<const void> reading_rows(const at::Tensor& matrix);
StridedRows<void> writing_rows(const at::Tensor& matrix);

// a @ b. `b` may be column-major, or else `a` may. With the `ends` of groups, as in matmul.h, `b`
// has a matrix for each, unless `a` is column-major: they then cut the dim that is summed over.
gemm::Problem gemm_problem(const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends = {});

// An uninitialised result for the problem, with the dtype and device of `a`.
at::Tensor empty_product(const at::Tensor& a, const gemm::Problem& problem);

}  // namespace hotops::ops
