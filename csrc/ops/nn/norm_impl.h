// The helper ops under layer norm and RMS norm. core/nn/norm.h says which dtypes they take.
#pragma once

#include "ops/common/buffers.h"

namespace hotops::ops {

struct NormOptions {
  int64_t dims;  // how many of the last ones are normalised
  bool subtract_mean;
  double eps;
  double weight_offset;
};

// Any may be undefined.
struct NormParameters {
  at::Tensor weight;
  at::Tensor bias;
};

struct NormGradients {
  at::Tensor input;
  at::Tensor residual;  // only where its dtype is not the input's
  at::Tensor weight;
  at::Tensor bias;
};

bool is_norm_pair(at::ScalarType input, at::ScalarType output);

// The kernels read both parameters in the input's dtype, or both in float32.
at::ScalarType parameter_type(const at::Tensor& input, const NormParameters& parameters);

// The output; the sum, if `residual` is defined; and each row's moments, if they are to be kept.
std::tuple<at::Tensor, at::Tensor, at::Tensor> norm_forward(
    const at::Tensor& input, const at::Tensor& residual, const NormParameters& parameters,
    const NormOptions& options, at::ScalarType out_dtype, bool keep_moments);

// `input` is what was normalised, and `grad_sum` may be undefined.
NormGradients norm_backward(const at::Tensor& grad_output, const at::Tensor& grad_sum,
                            const at::Tensor& input, const NormParameters& parameters,
                            const at::Tensor& moments, const NormOptions& options,
                            at::ScalarType residual_dtype);

}  // namespace hotops::ops
