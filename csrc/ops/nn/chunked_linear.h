// A linear layer whose output, the logits, exists for only one chunk of tokens at a time.
#pragma once

#include <array>

#include "core/common/function_ref.h"
#include "ops/common/buffers.h"

namespace hotops::ops {

// For the input, the linear weight and the bias.
using WantedGradients = std::array<bool, 3>;
using LinearGradients = std::array<at::Tensor, 3>;

// Consecutive tokens.
struct Chunk {
  int64_t first;
  int64_t count;

  // An undefined tensor stays so.
  [[nodiscard]] at::Tensor of(const at::Tensor& tokens) const {
    return tokens.defined() ? tokens.narrow(0, first, count) : tokens;
  }
};

// A layer in the dtype of its matmuls. On a GPU it gains classes until rows of logits are aligned.
struct PaddedLinear {
  PaddedLinear(const at::Tensor& raw_weight, const at::Tensor& raw_bias, at::ScalarType type);

  // Without the added classes.
  [[nodiscard]] at::Tensor logits(const at::Tensor& input) const;

  int64_t classes;
  at::Tensor weight;
  at::Tensor bias;
};

// The first tokens' logits, which a forward pass keeps so that the backward pass can skip their
// matmul.
struct KeptLogits {
  // The width of `values`, which is the same on every device. _fake.py repeats it.
  static int64_t columns(int64_t classes);

  at::Tensor values;
  bool filled = false;
};

// Fills `gradient`, which has the layer's padding, with that of the chunk's logits. It may leave
// out a float32 factor of each row and return those, if the layer has no bias.
using MakeGradient =
    FunctionRef<at::Tensor(Chunk, const PaddedLinear&, const at::Tensor& gradient)>;

// The gradients of a linear layer's operands, a chunk of tokens at a time. With `wide`, they are
// all float32. Otherwise they have their operands' dtypes, or the input's has `grad_input_dtype`.
struct GradientTypes {
  bool wide = false;
  std::optional<at::ScalarType> grad_input_dtype;
};
LinearGradients chunked_gradients(const at::Tensor& input, const at::Tensor& weight,
                                  const at::Tensor& bias, WantedGradients wanted, MakeGradient make,
                                  GradientTypes types = {});

// Runs a linear layer a chunk of tokens at a time, and calls visit(chunk, logits) on each. If any
// gradient is wanted, `visit` must replace the logits by theirs. Their rows may be padded.
// The input's gradient has the input's dtype, unless `grad_input_dtype` is given.
LinearGradients chunked_linear(const at::Tensor& input, const at::Tensor& weight,
                               const at::Tensor& bias, WantedGradients wanted,
                               FunctionRef<void(Chunk, const at::Tensor&)> visit,
                               std::optional<at::ScalarType> grad_input_dtype = {});

// The same, but visit(chunk, logits, gradient) writes to `gradient`, which is the logits unless
// they are kept.
using KeepingVisit = FunctionRef<void(Chunk, const at::Tensor&, const at::Tensor&)>;
LinearGradients chunked_linear(const at::Tensor& input, const at::Tensor& weight,
                               const at::Tensor& bias, WantedGradients wanted,
                               const KeptLogits& kept, KeepingVisit visit,
                               std::optional<at::ScalarType> grad_input_dtype = {});

}  // namespace hotops::ops
