#include "ops/nn/expert_activation.h"

#include <ATen/ScalarOps.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/mul.h>

#include <cmath>

#include "ops/nn/activation.h"
#include "ops/nn/gated_impl.h"

namespace hotops::ops {
namespace {

using at::Tensor;

bool is_plain_gate(const ExpertActivation& form) {
  return !form.interleaved && !form.limit && form.alpha == 1 && form.up_offset == 0;
}

std::pair<Tensor, Tensor> expert_gate_and_up(const ExpertActivation& form, const Tensor& hidden) {
  const c10::SymInt half = hidden.sym_size(-1) / 2;
  if (!form.interleaved) {
    return {hidden.narrow_symint(-1, 0, half), hidden.narrow_symint(-1, half, half)};
  }
  const Tensor pairs = hidden.unflatten_symint(-1, {half, 2});
  return {pairs.select(-1, 0), pairs.select(-1, 1)};
}

// The two tensors whose plain gated activation is this one. An undefined second means halves.
std::pair<Tensor, Tensor> plain_gate_operands(const ExpertActivation& form, const Tensor& hidden) {
  if (is_plain_gate(form)) return {hidden, {}};
  auto [gate, up] = expert_gate_and_up(form, hidden);
  if (form.limit) {
    gate = gate.clamp_max(*form.limit);
    up = up.clamp(-*form.limit, *form.limit);
  }
  if (form.up_offset != 0) up = up + form.up_offset;
  if (form.alpha == 1) return {gate, up};
  return {gate * form.alpha, up * (1 / form.alpha)};
}

template <class... Tensors>
Tensor call_activation_op(const char* name, std::string_view function, const Tensors&... tensors) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(name, "")
      .typed<Tensor(const Tensors&..., std::string_view)>()
      .call(tensors..., function);
}

}  // namespace

void ExpertActivation::check() const {
  const bool is_silu = parse_activation(function) == nn::Activation::kSilu;
  TORCH_CHECK_VALUE(gated || is_plain_gate(*this),
                    "moe: interleaved, limit, alpha and up_offset describe a gate, but got one of "
                    "them with gated=False");
  TORCH_CHECK_VALUE(!limit || *limit > 0, "moe: expected limit to be above 0, but got ",
                    limit.value_or(0));
  TORCH_CHECK_VALUE(std::isfinite(alpha) && alpha > 0,
                    "moe: expected alpha to be finite and above 0, but got ", alpha);
  TORCH_CHECK_VALUE(alpha == 1 || is_silu,
                    "moe: expected activation to be 'silu' with an alpha, but got '", function,
                    "'");
  TORCH_CHECK_VALUE(std::isfinite(up_offset), "moe: expected up_offset to be finite, but got ",
                    up_offset);
}

Tensor ExpertActivation::aten_forward(const Tensor& hidden) const {
  if (!gated) return aten_activation(hidden, function);
  const auto [gate, up] = plain_gate_operands(*this, hidden);
  return aten_gated(gate, up, function);
}

Tensor ExpertActivation::forward(const Tensor& hidden) const {
  if (!gated) return call_activation_op("hotops::_activation_forward", function, hidden);
  const auto [gate, up] = plain_gate_operands(*this, hidden);
  return gated_forward(gate, up, function);
}

std::pair<Tensor, Tensor> ExpertActivation::backward(const Tensor& grad_output,
                                                     const Tensor& hidden, bool recompute) const {
  if (!gated) {
    return {call_activation_op("hotops::_activation_backward", function, grad_output, hidden),
            recompute ? forward(hidden) : Tensor()};
  }
  const auto [grad_gate, grad_up, output] = [&] {
    const auto [gate, up] = plain_gate_operands(*this, hidden);
    return gated_backward(grad_output, gate, up, function, recompute);
  }();
  if (is_plain_gate(*this)) return {grad_gate, output};
  if (limit) {
    const auto [gate, up] = expert_gate_and_up(*this, hidden);
    grad_gate.masked_fill_(gate > *limit, 0);
    grad_up.masked_fill_(up.abs() > *limit, 0);
  }
  const Tensor grad_hidden = hidden.new_empty(hidden.sizes());
  auto [gate_columns, up_columns] = expert_gate_and_up(*this, grad_hidden);
  at::mul_out(gate_columns, grad_gate, at::native::wrapped_scalar_tensor(alpha));
  at::mul_out(up_columns, grad_up, at::native::wrapped_scalar_tensor(1 / alpha));
  return {grad_hidden, output};
}

}  // namespace hotops::ops
