// The kernels of the two ops of an AdamW step.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/common/buffers.h"

namespace hotops::ops {

// The norm of all the gradients together, in float64, on the first one's device.
at::Tensor gradient_norm_kernel(at::TensorList grads, const OptionalTensor& grad_scale);

// Updates one group. `max_exp_avg_sqs` is empty without AMSGrad.
void adamw_kernel(at::TensorList params, at::TensorList grads, at::TensorList exp_avgs,
                  at::TensorList exp_avg_sqs, at::TensorList max_exp_avg_sqs, at::TensorList steps,
                  at::IntArrayRef seeds, const at::Tensor& norm, double max_norm, double lr,
                  const OptionalTensor& lr_scale, double beta1, double beta2, double eps,
                  double weight_decay, bool maximize, const OptionalTensor& grad_scale,
                  const OptionalTensor& found_inf);

}  // namespace hotops::ops
