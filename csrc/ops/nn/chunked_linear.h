#pragma once

#include "core/common/function_ref.h"
#include "ops/nn/linear_loss_impl.h"

namespace hotops::ops {

// Consecutive tokens.
struct Chunk {
  int64_t first;
  int64_t count;

  [[nodiscard]] at::Tensor of(const at::Tensor& tokens) const {
    return tokens.narrow(0, first, count);
  }
};

// Runs a linear layer a chunk of tokens at a time, and calls visit(chunk, logits) on each. If any
// gradient is wanted, `visit` must replace the logits by theirs. Their rows may be padded.
// The input's gradient has the input's dtype, unless `grad_input_dtype` is given.
LinearGradients chunked_linear(const at::Tensor& input, const at::Tensor& weight,
                               const at::Tensor& bias, WantedGradients wanted,
                               FunctionRef<void(Chunk, const at::Tensor&)> visit,
                               std::optional<at::ScalarType> grad_input_dtype = {});

}  // namespace hotops::ops
