// The steps of torch.ops.hotops.dropout, for ops that drop values among their other work.
#pragma once

#include <ATen/core/Tensor.h>

namespace hotops::ops {

// The draw is an op of its own, so that compilers, checkpointing and graphs all see it.
at::Tensor draw_dropout_seed(const at::Tensor& input);

// Autograd can differentiate this one.
at::Tensor seeded_dropout(const at::Tensor& input, double p, const at::Tensor& seed);

// `addend`, if it is defined, is added to the result.
at::Tensor apply_dropout(const at::Tensor& input, double p, const at::Tensor& seed,
                         const at::Tensor& addend = {});

}  // namespace hotops::ops
