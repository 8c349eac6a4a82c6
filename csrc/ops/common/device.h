// The glue between a tensor's device and the core's launchers.
#pragma once

#include <ATen/core/Tensor.h>

#ifdef HOTOPS_WITH_CUDA
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#endif

#include "core/common/portability.h"
#include "core/common/rebuild.h"

namespace hotops::ops {

// Calls launch(stream) with the tensor's GPU current. Write `launch` as a generic lambda whose
// parameter reaches the launcher: a CPU build then never refers to the launcher.
template <class Launch>
void on_gpu([[maybe_unused]] const at::Tensor& tensor, [[maybe_unused]] const Launch& launch) {
#ifdef HOTOPS_WITH_CUDA
  const c10::cuda::CUDAGuard guard(tensor.device());
  launch(c10::cuda::getCurrentCUDAStream().stream());
#else
  TORCH_CHECK(false, "hotops was built for the CPU alone, and got a tensor on ", tensor.device(),
              ". With nvcc on PATH, rebuild it: HOTOPS_CUDA=ON ", rebuild_command());
#endif
}

// Zeros for a tensor that is not on a GPU.
inline Architecture gpu_architecture(const at::Tensor& tensor) {
  Architecture found{};
  if (tensor.is_cuda()) on_gpu(tensor, [&](auto stream) { found = architecture_cuda(stream); });
  return found;
}

inline void check_same_device(const char* op, const char* name, const at::Tensor& tensor,
                              const at::Tensor& input) {
  TORCH_CHECK(tensor.device() == input.device(), op, ": expected ", name,
              " on the input's device, ", input.device(), ", but it is on ", tensor.device());
}

}  // namespace hotops::ops
