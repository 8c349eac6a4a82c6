// The GEMM that is written for Hopper: which tensors it takes, and how to call it.
#pragma once

#include "ops/common/buffers.h"
#include "ops/common/device.h"
#include "ops/common/gemm_problem.h"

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

at::Tensor hopper_gemm(const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends);

}  // namespace hotops::ops
