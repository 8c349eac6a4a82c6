// Layer norm over the rows of a matrix. The input and output types are equal, or one is float32.
// Parameters, and their gradients, are all float32 or all of the input's type; each may be absent.
#pragma once

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops::nn {

struct alignas(8) RowMoments {
  float mean;
  float inverse_deviation;
};

struct LayerNormForward {
  int64_t rows;
  int64_t width;
  ConstBuffer input;
  ConstBuffer weight;
  ConstBuffer bias;
  float epsilon;
  Buffer output;
  RowMoments* moments;  // may be absent
};

struct LayerNormBackward {
  int64_t rows;
  int64_t width;
  ConstBuffer grad_output;
  ConstBuffer input;
  ConstBuffer weight;
  const RowMoments* moments;
  Buffer grad_input;
  Buffer grad_weight;
  Buffer grad_bias;
};

void layer_norm_forward_cuda(const LayerNormForward& args, Stream stream);

void layer_norm_backward_cuda(const LayerNormBackward& args, const AllocateFloats& allocate,
                              Stream stream);

}  // namespace hotops::nn
