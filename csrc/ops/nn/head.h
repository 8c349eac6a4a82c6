// A language model's head, the linear layer that makes its logits, for the ops that fuse it with
// a loss.
#pragma once

#include "ops/common/routing.h"
#include "ops/nn/chunked_linear.h"

namespace hotops::ops {

// What an op's messages call a head's tensors.
struct HeadNames {
  const char* input = "input";
  const char* weight = "linear_weight";
  const char* bias = "linear_bias";
};

struct Head {
  at::Tensor input;
  at::Tensor weight;
  at::Tensor bias;  // may be undefined

  // For a public op, whose input is [..., features].
  void check(const char* op, const HeadNames& names = {}) const;

  // For a helper op, whose input is [tokens, features] in the dtype of the matmuls.
  void check_operands(const char* op, WantedGradients wanted, const HeadNames& names = {}) const;

  [[nodiscard]] WantedGradients learned() const {
    return {input.requires_grad(), weight.requires_grad(), bias.defined() && bias.requires_grad()};
  }

  // All the logits, in the input's dtype. Autograd can differentiate them.
  [[nodiscard]] at::Tensor logits() const;
};

inline c10::SymIntArrayRef token_shape(const at::Tensor& input) {
  return input.sym_sizes().slice(0, input.dim() - 1);
}

// `vector` may be undefined.
void check_class_vector(const char* op, const char* name, const at::Tensor& vector,
                        const c10::SymInt& classes, const at::Tensor& input);

void save_wanted(AutogradContext* context, WantedGradients wanted);
WantedGradients saved_wanted(AutogradContext* context);

// Gradients that a forward pass made, times the upstream gradient: a scalar or, if there is only
// the input's gradient, a value for each token.
LinearGradients times_upstream(LinearGradients gradients, const at::Tensor& upstream);

}  // namespace hotops::ops
