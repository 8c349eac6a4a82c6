// From tensors to the problems of core/gemm/gemm.h.
#pragma once

#include "core/gemm/gemm.h"
#include "ops/common/buffers.h"
#include "ops/common/device.h"

namespace hotops::ops {

// Whether this build has our GEMM for the tensor's device and dtype.
bool has_hopper_gemm(const at::Tensor& tensor);

// As on_gpu(), where has_hopper_gemm() holds.
template <class Launch>
void on_hopper([[maybe_unused]] const at::Tensor& tensor, [[maybe_unused]] const Launch& launch) {
#ifdef HOTOPS_WITH_SM90A
  on_gpu(tensor, launch);
#else
  TORCH_INTERNAL_ASSERT(false, "this build has no kernels for sm_90a");
#endif
}

// The matrices, transposed if they are column-major, so that a row is a row in memory.
at::Tensor as_stored(const at::Tensor& matrices);

// Whether that GEMM can take a row-major matrix, or a batch of them, as it lies in memory.
bool suits_hopper_gemm(const at::Tensor& matrices);

// An undefined tensor gives absent rows, and a vector one row.
StridedRows<const void> reading_rows(const at::Tensor& matrix);
StridedRows<void> writing_rows(const at::Tensor& matrix);

// a @ b. `b` may be column-major, or else `a` may. With the `ends` of groups, as in matmul.h, `b`
// has a matrix for each, unless `a` is column-major: they then cut the dim that is summed over.
gemm::Problem gemm_problem(const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends = {});

// An uninitialised result for the problem, with the dtype and device of `a`.
at::Tensor empty_product(const at::Tensor& a, const gemm::Problem& problem);

at::Tensor hopper_gemm(const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends);

}  // namespace hotops::ops
