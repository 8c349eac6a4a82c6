// What torch.ops.hotops.layer_norm and rms_norm run.
#pragma once

#include "ops/common/buffers.h"

namespace hotops::ops {

at::Tensor layer_norm(const at::Tensor& input, c10::SymIntArrayRef normalized_shape,
                      const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                      std::optional<at::ScalarType> out_dtype);

at::Tensor rms_norm(const at::Tensor& input, c10::SymIntArrayRef normalized_shape,
                    const OptionalTensor& weight, std::optional<double> eps, double weight_offset,
                    std::optional<at::ScalarType> out_dtype);

}  // namespace hotops::ops
