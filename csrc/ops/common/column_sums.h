#pragma once

#include "core/common/column_sums.h"
#include "ops/common/buffers.h"
#include "ops/common/device.h"

namespace hotops::ops {

// Sums over the first dim in float32, or in float64 if that is the tensor's dtype.
inline at::Tensor column_sums(const at::Tensor& tensor, at::ScalarType type) {
  if (tensor.scalar_type() == at::kDouble) return tensor.sum(0).to(type);
  if (!tensor.is_cuda() || tensor.numel() == 0) {
    return tensor.sum(0, /*keepdim=*/false, at::kFloat).to(type);
  }
  const at::Tensor rows = packed(tensor);
  at::Tensor sums = empty_on(rows, rows.sizes().slice(1), type);
  Workspace workspace(rows);
  on_gpu(rows, [&](auto stream) {
    column_sums_cuda(reading(rows), rows.size(0), sums.numel(), writing(sums),
                     workspace.allocator(), stream);
  });
  return sums;
}

}  // namespace hotops::ops
