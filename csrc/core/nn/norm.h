// Layer norm and RMS norm over the rows of a matrix. The input and output types are equal, or one
// is float32. Parameters, and their gradients, are all float32 or all of the input's type; each may
// be absent.
#pragma once

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops::nn {

struct alignas(8) RowMoments {
  float mean;  // 0 for an RMS norm
  float rstd;
};

struct Norm {
  int64_t rows;
  int64_t width;
  bool subtract_mean;  // true for layer norm
  ConstBuffer input;
  ConstBuffer weight;
  float weight_offset;  // 0 without a weight
};

struct NormForward : Norm {
  ConstBuffer bias;
  float epsilon;
  Buffer output;
  RowMoments* moments;  // may be absent
  // If there is a residual, `sum` gets the input plus it, in the input's type, and is normalised.
  // The residual has the input's type, or any type beside a float32 input.
  ConstBuffer residual;
  Buffer sum;
};

// After a forward pass with a residual, `input` is the sum.
struct NormBackward : Norm {
  ConstBuffer grad_output;
  const RowMoments* moments;
  Buffer grad_input;
  Buffer grad_weight;
  Buffer grad_bias;
  // Each may be absent.
  ConstBuffer grad_sum;  // of the input's type; it is added to grad_input
  Buffer grad_residual;  // a 16-bit copy of a float32 grad_input
};

void norm_forward_cuda(const NormForward& args, Stream stream);

void norm_backward_cuda(const NormBackward& args, const AllocateFloats& allocate, Stream stream);

}  // namespace hotops::nn
