// activation(gate) * up, on matrices of one type whose rows may have any stride and alignment.
#pragma once

#include "core/nn/activation.h"

namespace hotops::nn {

struct Gated {
  int64_t rows;
  int64_t width;
  DType type;
  Activation activation;
  StridedRows<const void> gate;
  StridedRows<const void> up;
  StridedRows<void> output;
};

// The backward pass writes `output` again, unless it is absent. It may be `grad_output`'s memory.
struct GatedGradients {
  StridedRows<const void> grad_output;
  StridedRows<void> grad_gate;
  StridedRows<void> grad_up;
};

void gated_forward_cuda(const Gated& args, Stream stream);

void gated_backward_cuda(const Gated& args, const GatedGradients& gradients, Stream stream);

}  // namespace hotops::nn
