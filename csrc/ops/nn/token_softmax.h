// A token's softmax and its entropy, for linear_log_probs and linear_kl_div: what they hand to
// their kernels, and the ATen equivalents.
#pragma once

#include "core/nn/logit_row.h"
#include "ops/nn/head.h"

namespace hotops::ops {

// z = softcap * tanh(scale * logits / softcap). A temperature has been divided out of both.
struct LogitTransform {
  double scale;
  double softcap;  // 0 for none

  // `prefix` starts the names of logit_scale and softcap in messages.
  static LogitTransform parse(const char* op, const std::string& prefix, double logit_scale,
                              std::optional<double> softcap, double temperature);

  // In float32 or wider, and 0 in the rows where `skipped` is true. Autograd can differentiate it.
  [[nodiscard]] at::Tensor z(const at::Tensor& logits, const at::Tensor& skipped) const;

  // The logits' gradient, from that of z.
  [[nodiscard]] at::Tensor gradient(const at::Tensor& grad_z, const at::Tensor& z,
                                    const at::Tensor& skipped) const;

  [[nodiscard]] nn::Logits for_kernel(const at::Tensor& logits) const;
};

// The gradients that reach each token's result and its entropy. An undefined one is 0.
struct TokenUpstream {
  at::Tensor result;
  at::Tensor entropy;

  // Contiguous, after checking that each is float32 and has a value for each row of `input`.
  static TokenUpstream checked(const char* op, const OptionalTensor& result,
                               const OptionalTensor& entropy, const at::Tensor& input);

  // Of a Function that returns the result, then perhaps the entropy, then what has no gradient.
  static TokenUpstream received(const variable_list& gradients) {
    return {gradients[0], gradients.size() > 1 ? gradients[1] : at::Tensor()};
  }

  [[nodiscard]] bool any() const { return result.defined() || entropy.defined(); }
  [[nodiscard]] bool needs_aten() const {
    return needs_aten_backward(result) || needs_aten_backward(entropy);
  }
  [[nodiscard]] TokenUpstream of(Chunk chunk) const {
    return {chunk.of(result), chunk.of(entropy)};
  }

  // `gradient` is undefined if none is wanted.
  [[nodiscard]] nn::LogitGradient for_kernel(const at::Tensor& gradient) const;
};

// How the tokens' results become an op's result.
struct TokenReduction {
  int64_t kind;        // an at::Reduction
  at::Tensor counted;  // bool; the other tokens' results are 0

  // A mean over no tokens is 0, so that a rank without any can take part in a step.
  [[nodiscard]] at::Tensor of(const at::Tensor& results) const;

  // Each token's upstream gradients, from those of the op's results.
  [[nodiscard]] TokenUpstream spread(const TokenUpstream& upstream) const;

  // Whether the forward pass can make the head's gradients, and so spare the backward pass the
  // logits. It makes them for unit_upstream(), and finish() completes them.
  [[nodiscard]] bool allows_early_gradients(const Head& head) const;
  [[nodiscard]] at::Tensor unit_upstream() const;
  [[nodiscard]] LinearGradients finish(const LinearGradients& early,
                                       const at::Tensor& upstream) const;
};

// A Function cannot return an undefined tensor.
inline variable_list only_defined(variable_list tensors) {
  std::erase_if(tensors, [](const at::Tensor& tensor) { return !tensor.defined(); });
  return tensors;
}

inline float* mutable_floats_of(const at::Tensor& tensor) {
  return static_cast<float*>(writing(tensor).data);
}

// p * values, but 0 where p is, even if the value is infinite.
at::Tensor times_probability(const at::Tensor& p, const at::Tensor& values);

at::Tensor aten_entropy(const at::Tensor& log_p);

// The part of z's gradient that comes through the entropy.
at::Tensor aten_entropy_gradient(const at::Tensor& upstream, const at::Tensor& log_p);

// Calls body(block) on runs of rows that are small enough for ATen's float32 temporaries to stay
// in the cache.
void for_each_row_block(const at::Tensor& logits, FunctionRef<void(Chunk)> body);

// For a backward pass that must be composed from ATen. `forward` returns each token's result and
// its entropy, stacked.
LinearGradients head_gradients_through_aten(FunctionRef<at::Tensor(const Head&)> forward,
                                            const Head& head, const TokenUpstream& upstream);

}  // namespace hotops::ops
