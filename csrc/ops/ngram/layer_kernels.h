// What the ops of Engram's gate and mix share. Only the GPU has kernels for them.
#pragma once

#include "ops/common/buffers.h"

namespace hotops::ops {

// `columns` is the branches times their width.
inline bool fits_kernel(const at::Tensor& input, const c10::SymInt& columns) {
  return input.is_cuda() && input.sym_numel() > 0 && columns > 0 && columns <= kMaxRowWidth;
}

inline void check_on_kernel(const char* op, const at::Tensor& input, int64_t columns) {
  check_kernel_dtype(op, "input", input.scalar_type());
  TORCH_CHECK(fits_kernel(input, columns), op, ": its kernel takes a CUDA tensor of 1 to ",
              kMaxRowWidth, " values a token, but got ", input.sizes(), " on ", input.device());
}

// Allocates partial gradients for a [branches, width, ...] parameter: one for each of `tasks`, up
// to the number that fills a GPU.
inline at::Tensor empty_partials(const at::Tensor& parameter, int64_t tasks) {
  constexpr int64_t kBusyColumns = 1 << 22;
  constexpr int64_t kMost = 1 << 12;
  const int64_t columns = parameter.size(0) * parameter.size(1);
  at::DimVector shape{std::min({tasks, kBusyColumns / columns + 1, kMost})};
  shape.append(parameter.sizes().begin(), parameter.sizes().end());
  return empty_on(parameter, shape, at::kFloat);
}

}  // namespace hotops::ops
