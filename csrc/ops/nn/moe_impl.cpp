#include "ops/nn/moe_impl.h"

#include <ATen/Context.h>

#include <limits>
#include <utility>

#include "ops/common/device.h"
#include "ops/common/matmul.h"
#include "ops/common/routing.h"
#include "ops/common/without_autocast.h"
#include "ops/nn/expert_matmuls.h"

namespace hotops::ops {
namespace {

using at::Tensor;

void check_moe_shape(const char* name, const Tensor& tensor, c10::SymIntArrayRef shape,
                     const char* meaning) {
  TORCH_CHECK_VALUE(!tensor.defined() || tensor.sym_sizes() == shape, "moe: expected ", name,
                    " of shape ", shape, " (", meaning, "), but got ", tensor.sym_sizes());
}

// What the public op settles before it calls a helper op.
void check_moe_helper(const MoeOperands& operands, const ExpertActivation& activation) {
  operands.check(activation);
  const Tensor& input = operands.input;
  TORCH_CHECK(input.dim() == 2, "moe: expected input to be a matrix, but got ", input.sizes());
  check_kernel_dtype("moe", "input", input.scalar_type());
  check_kernel_dtype("moe", "expert_weights", operands.expert_weights.scalar_type());
  for (const Tensor& parameter :
       {operands.gate_up_weight, operands.down_weight, operands.gate_up_bias, operands.down_bias}) {
    if (!parameter.defined()) continue;
    check_tensor("moe", "a parameter", parameter, parameter.sizes(), input.scalar_type(), input);
  }
  TORCH_CHECK(operands.expert_ids.numel() <= std::numeric_limits<int32_t>::max(),
              "moe: expected fewer than 2^31 expert_ids, but got ", operands.expert_ids.numel());
}

// In the weight's own layout, so that autograd needn't copy it.
Tensor expert_weight_gradient(const Tensor& weight, const Tensor& grad_rows, const Tensor& rows,
                              const ExpertRouting& routing) {
  return is_column_major(weight) ? grouped_gemm_over_rows(rows, grad_rows, routing.ends()).mT()
                                 : grouped_gemm_over_rows(grad_rows, rows, routing.ends());
}

// Each expert's sum of its rows times their scales. A matmul sums in a fixed order.
Tensor expert_bias_gradient(const Tensor& grad_rows, const Tensor& scales,
                            const ExpertRouting& routing) {
  const at::NoTF32Guard as_exact_as_a_sum;
  return grouped_gemm_over_rows(scales.to(grad_rows.scalar_type()), grad_rows, routing.ends())
      .squeeze(1);
}

MoeResults moe_forward_kernel(const Tensor& input, const Tensor& gate_up_weight,
                              const Tensor& down_weight, const Tensor& expert_ids,
                              const Tensor& expert_weights, const OptionalTensor& gate_up_bias,
                              const OptionalTensor& down_bias, std::string_view function,
                              bool gated, bool interleaved, std::optional<double> limit,
                              double alpha, double up_offset) {
  const ExpertActivation activation{function, gated, interleaved, limit, alpha, up_offset};
  const MoeOperands operands{input,
                             gate_up_weight,
                             down_weight,
                             expert_ids,
                             expert_weights,
                             or_undefined(gate_up_bias),
                             or_undefined(down_bias)};
  check_moe_helper(operands, activation);
  const at::NoGradGuard no_grad;
  const WithoutAutocast guard;
  const ExpertRouting routing(expert_ids, gate_up_weight.size(0));
  auto [hidden, active] = expert_activations(operands, activation, routing);
  const Tensor rows = grouped_gemm(std::exchange(active, {}), down_weight.mT(), routing.ends());
  return {routing.sum_rows(rows, expert_weights, operands.down_bias), hidden};
}

MoeGradients moe_backward_kernel(const Tensor& grad_output, const Tensor& hidden,
                                 const Tensor& input, const Tensor& gate_up_weight,
                                 const Tensor& down_weight, const Tensor& expert_ids,
                                 const Tensor& expert_weights, const OptionalTensor& gate_up_bias,
                                 const OptionalTensor& down_bias, std::string_view function,
                                 bool gated, bool interleaved, std::optional<double> limit,
                                 double alpha, double up_offset, MoeWanted wanted) {
  const ExpertActivation activation{function, gated, interleaved, limit, alpha, up_offset};
  const MoeOperands operands{input,
                             gate_up_weight,
                             down_weight,
                             expert_ids,
                             expert_weights,
                             or_undefined(gate_up_bias),
                             or_undefined(down_bias)};
  check_moe_helper(operands, activation);
  const int64_t pairs = expert_ids.numel();
  const at::ScalarType type = input.scalar_type();
  check_tensor("moe", "grad_output", grad_output, {input.size(0), down_weight.size(1)}, type,
               input);
  check_tensor("moe", "hidden", hidden, {pairs, gate_up_weight.size(1)}, type, input);
  const at::NoGradGuard no_grad;
  const WithoutAutocast guard;

  const auto [wants_input, wants_gate_up, wants_down, wants_weights, wants_gate_up_bias,
              wants_down_bias] = wanted;
  const bool wants_hidden = wants_input || wants_gate_up || wants_gate_up_bias;
  MoeGradients gradients;
  auto& [grad_input, grad_gate_up, grad_down, grad_weights, grad_gate_up_bias, grad_down_bias] =
      gradients;
  const ExpertRouting routing(expert_ids, gate_up_weight.size(0));
  Tensor grad_hidden;
  {  // These rows are freed before the first matmul's gradients need as many.
    const Tensor grad_rows = routing.of_tokens(grad_output);
    const ActivationGradients found =
        expert_activation_gradients(grad_rows, hidden, operands, activation, routing,
                                    {wants_hidden, wants_down, wants_weights});
    grad_hidden = found.hidden;
    if (wants_weights) {
      if (operands.down_bias.defined()) {
        found.weights.add_(
            routing.chosen(gemm_as(at::kFloat, grad_output, operands.down_bias.t())));
      }
      grad_weights = found.weights.to(expert_weights.scalar_type());
    }
    if (wants_down) {
      grad_down = expert_weight_gradient(down_weight, grad_rows, found.weighted_active, routing);
    }
    if (wants_down_bias) {
      grad_down_bias = expert_bias_gradient(grad_rows, routing.of_pairs(expert_weights), routing);
    }
  }
  if (wants_input) {
    grad_input = routing.sum_rows(grouped_gemm(grad_hidden, gate_up_weight, routing.ends()));
  }
  if (wants_gate_up) {
    grad_gate_up =
        expert_weight_gradient(gate_up_weight, grad_hidden, routing.of_tokens(input), routing);
  }
  if (wants_gate_up_bias) {
    grad_gate_up_bias = expert_bias_gradient(grad_hidden, input.new_ones({pairs, 1}), routing);
  }
  return gradients;
}

}  // namespace

void MoeOperands::check(const ExpertActivation& activation) const {
  activation.check();
  for (const auto& [name, tensor] : {std::pair{"input", &input},
                                     {"gate_up_weight", &gate_up_weight},
                                     {"down_weight", &down_weight},
                                     {"expert_ids", &expert_ids},
                                     {"expert_weights", &expert_weights},
                                     {"gate_up_bias", &gate_up_bias},
                                     {"down_bias", &down_bias}}) {
    const bool is_bias = tensor == &gate_up_bias || tensor == &down_bias;
    if (is_bias && !tensor->defined()) continue;
    TORCH_CHECK_TYPE(tensor->defined() && tensor->layout() == at::kStrided, "moe: expected ", name,
                     " to be a dense tensor");
    check_same_device("moe", name, *tensor, input);
    const at::ScalarType type = tensor->scalar_type();
    const bool is_ids = tensor == &expert_ids;
    TORCH_CHECK_TYPE(is_ids ? type == at::kLong || type == at::kInt
                            : is_kernel_dtype(type) || type == at::kDouble,
                     "moe: expected ", name, " to be ",
                     is_ids ? "int64 or int32" : "float32, float16, bfloat16 or float64",
                     ", but got ", type);
  }
  TORCH_CHECK_VALUE(input.dim() >= 1, "moe: expected input of shape [..., features], but got []");
  TORCH_CHECK_VALUE(down_weight.dim() == 3 && down_weight.sym_size(0) > 0,
                    "moe: expected down_weight of shape [experts, features, intermediate] with at "
                    "least one expert, but got ",
                    down_weight.sym_sizes());
  const c10::SymInt experts = down_weight.sym_size(0);
  const c10::SymInt width = down_weight.sym_size(2) * (activation.gated ? 2 : 1);
  check_moe_shape("gate_up_weight", gate_up_weight, {experts, width, input.sym_size(-1)},
                  activation.gated ? "experts, twice down_weight's last dim, the input's features"
                                   : "experts, down_weight's last dim, the input's features");
  check_moe_shape("gate_up_bias", gate_up_bias, {experts, width}, "gate_up_weight's first dims");
  check_moe_shape("down_bias", down_bias, {experts, down_weight.sym_size(1)},
                  "down_weight's first dims");
  at::SymDimVector choices(input.sym_sizes());
  choices.back() = expert_ids.dim() > 0 ? expert_ids.sym_size(-1) : 1;
  check_moe_shape("expert_ids", expert_ids, choices, "the input's tokens, choices");
  check_moe_shape("expert_weights", expert_weights, choices, "that of expert_ids");
}

MoeResults moe_forward(const MoeOperands& operands, const ExpertActivation& activation) {
  return call_helper<moe_forward_kernel>(
      "hotops::_moe_forward", operands.input, operands.gate_up_weight, operands.down_weight,
      operands.expert_ids, operands.expert_weights, if_defined(operands.gate_up_bias),
      if_defined(operands.down_bias), activation.function, activation.gated, activation.interleaved,
      activation.limit, activation.alpha, activation.up_offset);
}

MoeGradients moe_backward(const Tensor& grad_output, const Tensor& hidden,
                          const MoeOperands& operands, const ExpertActivation& activation,
                          MoeWanted wanted) {
  return call_helper<moe_backward_kernel>(
      "hotops::_moe_backward", grad_output, hidden, operands.input, operands.gate_up_weight,
      operands.down_weight, operands.expert_ids, operands.expert_weights,
      if_defined(operands.gate_up_bias), if_defined(operands.down_bias), activation.function,
      activation.gated, activation.interleaved, activation.limit, activation.alpha,
      activation.up_offset, wanted);
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  const std::string arguments =
      "Tensor input, Tensor gate_up_weight, Tensor down_weight, Tensor expert_ids, "
      "Tensor expert_weights, Tensor? gate_up_bias, Tensor? down_bias, str activation, bool gated, "
      "bool interleaved, float? limit, float alpha, float up_offset";
  define_helper<moe_forward_kernel>(library, "_moe_forward",
                                    "(" + arguments + ") -> (Tensor, Tensor)");
  define_helper<moe_backward_kernel>(
      library, "_moe_backward",
      "(Tensor grad_output, Tensor hidden, " + arguments +
          ", bool[6] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace hotops::ops
