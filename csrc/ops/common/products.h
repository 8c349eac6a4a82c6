// Matrix products of 16-bit factors whose result stays in float32.
#pragma once

#include "ops/common/device.h"

namespace hotops::ops {

// Whether ATen's products take `out_dtype` float32 beside this factor.
inline bool can_widen_product(const at::Tensor& factor) {
  if (!factor.is_cuda() || factor.scalar_type() == at::kFloat) return false;
  bool can = factor.scalar_type() == at::kHalf;
  if (!can) on_gpu(factor, [&](auto stream) { can = has_bfloat16_products_cuda(stream); });
  return can;
}

}  // namespace hotops::ops
