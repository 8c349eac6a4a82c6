#include "ops/nn/heads.h"

#include <ATen/ops/empty_like.h>

#include "core/nn/norm_rotary.h"
#include "ops/common/device.h"
#include "ops/common/routing.h"
#include "ops/nn/norm.h"
#include "ops/nn/norm_impl.h"
#include "ops/nn/rotary.h"

namespace hotops::ops {
namespace {

using at::Tensor;
using HeadGradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

constexpr const char* kNormRotaryOp = "_norm_rotary";

HeadPair swap_heads_and_tokens(const HeadPair& heads) {
  return {std::get<0>(heads).transpose(1, 2), std::get<1>(heads).transpose(1, 2)};
}

HeadPair rotate_tokens(const Tensor& q, const Tensor& k, const HeadSteps& steps, bool transposed) {
  if (!steps.cos.defined()) return {q, k};
  return swap_heads_and_tokens(rotate_heads(q.transpose(1, 2), k.transpose(1, 2), steps.cos,
                                            steps.sin, steps.interleaved, transposed));
}

NormOptions head_norm_options(const HeadSteps& steps) {
  return {1, false, steps.eps, steps.weight_offset};
}

// The output, nothing, and the moments.
auto norm_heads(const Tensor& heads, const Tensor& weight, const HeadSteps& steps) {
  return norm_forward(heads, {}, {weight, {}}, head_norm_options(steps), heads.scalar_type(), true);
}

// The norms and the rotation as kernels of their own, for what the fused one doesn't cover.

HeadPair separate_heads_forward(const Tensor& q, const Tensor& k, const HeadSteps& steps) {
  const auto [q_out, k_out] =
      rotate_tokens(std::get<0>(norm_heads(q, steps.q_weight, steps)),
                    std::get<0>(norm_heads(k, steps.k_weight, steps)), steps, false);
  return {q_out.contiguous(), k_out.contiguous()};
}

HeadGradients separate_heads_backward(const Tensor& grad_q, const Tensor& grad_k, const Tensor& q,
                                      const Tensor& k, const HeadSteps& steps) {
  const auto backward = [&](const Tensor& gradient, const Tensor& heads, const Tensor& weight) {
    return norm_backward(gradient, {}, heads, {weight, {}},
                         std::get<2>(norm_heads(heads, weight, steps)), head_norm_options(steps),
                         heads.scalar_type());
  };
  const auto [normed_q, normed_k] = rotate_tokens(grad_q, grad_k, steps, true);
  const NormGradients of_q = backward(normed_q, q, steps.q_weight);
  const NormGradients of_k = backward(normed_k, k, steps.k_weight);
  return {of_q.input, of_k.input, of_q.weight, of_k.weight};
}

// The checked operands of both helper ops, contiguous and aligned.
struct NormRotaryOperands {
  NormRotaryOperands(const Tensor& any_q, const Tensor& any_k, const HeadSteps& any)
      : q(packed(any_q)), k(packed(any_k)), steps{packed(any.q_weight),
                                                  packed(any.k_weight),
                                                  any.eps,
                                                  any.weight_offset,
                                                  packed(any.cos),
                                                  packed(any.sin),
                                                  any.interleaved} {
    TORCH_CHECK(q.dim() == 4 && k.dim() == 4, kNormRotaryOp,
                ": expected q and k of shape [batch, length, heads, dim], but got ", q.sizes(),
                " and ", k.sizes());
    const int64_t dim = q.size(3);
    check_kernel_dtype(kNormRotaryOp, "q", q.scalar_type());
    check_tensor(kNormRotaryOp, "k", k, {q.size(0), q.size(1), k.size(2), dim}, q.scalar_type(), q);
    for (const Tensor& weight : {steps.q_weight, steps.k_weight}) {
      check_tensor(kNormRotaryOp, "a weight", weight, {dim}, parameter_type(q, {weight, {}}), q);
    }
    const Tensor& cos = steps.cos;
    check_kernel_dtype(kNormRotaryOp, "cos", cos.scalar_type());
    TORCH_CHECK(cos.dim() == 3 && (cos.size(0) == 1 || cos.size(0) == q.size(0)) &&
                    cos.size(1) == q.size(1) && cos.device() == q.device(),
                kNormRotaryOp, ": expected cos of shape [batch or 1, length, width] on ",
                q.device(), ", but got ", cos.sizes(), " on ", cos.device(), " for a q of ",
                q.sizes());
    check_tensor(kNormRotaryOp, "sin", steps.sin, cos.sizes(), cos.scalar_type(), q);
    on_kernel = q.is_cuda() && q.numel() > 0 && k.numel() > 0 && !steps.interleaved &&
                cos.size(2) == dim && nn::has_norm_rotary_kernel(dim, dtype_of(q));
  }

  [[nodiscard]] nn::NormRotary for_kernel(const Tensor& q_result, const Tensor& k_result) const {
    const auto heads = [](const Tensor& input, const Tensor& result, const Tensor& weight) {
      return nn::NormedHeads{input.const_data_ptr(),          nullptr,         result.data_ptr(),
                             static_cast<int>(input.size(2)), reading(weight), {}};
    };
    return {q.size(0) * q.size(1),
            static_cast<int>(q.size(3)),
            dtype_of(q),
            heads(q, q_result, steps.q_weight),
            heads(k, k_result, steps.k_weight),
            static_cast<float>(steps.eps),
            static_cast<float>(steps.weight_offset),
            reading(steps.cos),
            reading(steps.sin),
            steps.cos.size(0) * steps.cos.size(1)};
  }

  Tensor q;
  Tensor k;
  HeadSteps steps;
  bool on_kernel;
};

HeadPair norm_rotary_forward_kernel(const Tensor& q, const Tensor& k, const Tensor& q_weight,
                                    const Tensor& k_weight, double eps, double weight_offset,
                                    const Tensor& cos, const Tensor& sin, bool interleaved) {
  const NormRotaryOperands operands(
      q, k, {q_weight, k_weight, eps, weight_offset, cos, sin, interleaved});
  if (!operands.on_kernel) return separate_heads_forward(operands.q, operands.k, operands.steps);
  const Tensor q_out = empty_on(q, q.sizes(), q.scalar_type());
  const Tensor k_out = empty_on(k, k.sizes(), k.scalar_type());
  on_gpu(q, [&](auto stream) {
    nn::norm_rotary_forward_cuda(operands.for_kernel(q_out, k_out), stream);
  });
  return {q_out, k_out};
}

HeadGradients norm_rotary_backward_kernel(const Tensor& grad_q, const Tensor& grad_k,
                                          const Tensor& q, const Tensor& k, const Tensor& q_weight,
                                          const Tensor& k_weight, double eps, double weight_offset,
                                          const Tensor& cos, const Tensor& sin, bool interleaved,
                                          bool trains_weights) {
  const NormRotaryOperands operands(
      q, k, {q_weight, k_weight, eps, weight_offset, cos, sin, interleaved});
  check_tensor(kNormRotaryOp, "grad_q", grad_q, q.sizes(), q.scalar_type(), q);
  check_tensor(kNormRotaryOp, "grad_k", grad_k, k.sizes(), q.scalar_type(), q);
  if (!operands.on_kernel) {
    const auto [dq, dk, dq_weight, dk_weight] =
        separate_heads_backward(grad_q, grad_k, operands.q, operands.k, operands.steps);
    return {dq, dk, trains_weights ? dq_weight : Tensor(), trains_weights ? dk_weight : Tensor()};
  }
  const Tensor dq = empty_on(q, q.sizes(), q.scalar_type());
  const Tensor dk = empty_on(k, k.sizes(), k.scalar_type());
  const Tensor dq_weight = trains_weights ? at::empty_like(operands.steps.q_weight) : Tensor();
  const Tensor dk_weight = trains_weights ? at::empty_like(operands.steps.k_weight) : Tensor();
  const Tensor packed_grad_q = packed(grad_q);
  const Tensor packed_grad_k = packed(grad_k);
  nn::NormRotary args = operands.for_kernel(dq, dk);
  args.q.grad_output = packed_grad_q.const_data_ptr();
  args.k.grad_output = packed_grad_k.const_data_ptr();
  args.q.grad_weight = writing(dq_weight);
  args.k.grad_weight = writing(dk_weight);
  Workspace workspace(q);
  on_gpu(q,
         [&](auto stream) { nn::norm_rotary_backward_cuda(args, workspace.allocator(), stream); });
  return {dq, dk, dq_weight, dk_weight};
}

}  // namespace

HeadPair composed_heads(const Tensor& q, const Tensor& k, const HeadSteps& steps) {
  const auto normed = [&](const Tensor& heads, const Tensor& weight) {
    if (!weight.defined()) return heads;
    return rms_norm(heads, weight.sym_sizes(), weight, steps.eps, steps.weight_offset,
                    heads.scalar_type());
  };
  HeadPair heads{normed(q, steps.q_weight), normed(k, steps.k_weight)};
  if (!steps.cos.defined()) return heads;
  const auto [q_first, k_first] = swap_heads_and_tokens(heads);
  return swap_heads_and_tokens(
      apply_rotary(q_first, k_first, steps.cos, steps.sin, steps.interleaved));
}

HeadPair heads_forward(const Tensor& q, const Tensor& k, const HeadSteps& steps) {
  if (!steps.q_weight.defined()) return rotate_tokens(q, k, steps, false);
  if (!steps.cos.defined()) return separate_heads_forward(q, k, steps);
  return call_helper<norm_rotary_forward_kernel>(
      "hotops::_norm_rotary_forward", q, k, steps.q_weight, steps.k_weight, steps.eps,
      steps.weight_offset, steps.cos, steps.sin, steps.interleaved);
}

HeadGradients heads_backward(const Tensor& grad_q, const Tensor& grad_k, const Tensor& q,
                             const Tensor& k, const HeadSteps& steps, bool trains_weights) {
  if (!steps.q_weight.defined()) {
    return std::tuple_cat(rotate_tokens(grad_q, grad_k, steps, true), HeadPair());
  }
  if (!steps.cos.defined()) return separate_heads_backward(grad_q, grad_k, q, k, steps);
  return call_helper<norm_rotary_backward_kernel>(
      "hotops::_norm_rotary_backward", grad_q, grad_k, q, k, steps.q_weight, steps.k_weight,
      steps.eps, steps.weight_offset, steps.cos, steps.sin, steps.interleaved, trains_weights);
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  const std::string operands =
      "Tensor q, Tensor k, Tensor q_weight, Tensor k_weight, float eps, float weight_offset, "
      "Tensor cos, Tensor sin, bool interleaved";
  define_helper<norm_rotary_forward_kernel>(library, "_norm_rotary_forward",
                                            "(" + operands + ") -> (Tensor, Tensor)");
  define_helper<norm_rotary_backward_kernel>(
      library, "_norm_rotary_backward",
      "(Tensor grad_q, Tensor grad_k, " + operands +
          ", bool trains_weights) -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace hotops::ops
