#pragma once

#include <ATen/ops/mul.h>

#include "core/common/scale_rows.h"
#include "ops/common/buffers.h"
#include "ops/common/device.h"

namespace hotops::ops {

// Fills the contiguous matrix `out` with each row times its factor, with no temporary of a wider
// dtype. Autograd and compilers can't follow it.
inline at::Tensor scale_rows_into(at::Tensor out, const at::Tensor& rows,
                                  const at::Tensor& factors) {
  const bool converts = rows.scalar_type() == out.scalar_type() || rows.scalar_type() == at::kFloat;
  if (!rows.is_cuda() || !converts || rows.numel() == 0 || rows.size(1) % kScaleRowsMultiple != 0) {
    return at::mul_out(out, rows, factors.view({rows.size(0), 1}));
  }
  const at::Tensor values = packed(rows);
  const at::Tensor scales = as_type(factors, at::kFloat).contiguous();
  on_gpu(rows, [&](auto stream) {
    scale_rows_cuda(reading(values), floats_of(scales), rows.size(0), rows.size(1), writing(out),
                    stream);
  });
  return out;
}

}  // namespace hotops::ops
