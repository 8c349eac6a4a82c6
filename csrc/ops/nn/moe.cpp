// The public op for a mixture's experts, with its autograd Function and its equivalent in ATen.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/arange.h>

#include "ops/common/matmul.h"
#include "ops/common/routing.h"
#include "ops/common/without_autocast.h"
#include "ops/nn/expert_routing.h"
#include "ops/nn/moe_impl.h"

namespace hotops::ops {
namespace {

using at::Tensor;

// One expert at a time. Where the ids can't be read, as under vmap or on the meta device, each
// expert runs on all the tokens, with the others masked.
Tensor aten_moe(const MoeOperands& operands, const ExpertActivation& activation) {
  const WithoutAutocast guard;
  const Tensor& input = operands.input;
  const std::vector<Tensor> gate_ups = operands.gate_up_weight.unbind();
  const std::vector<Tensor> downs = operands.down_weight.unbind();
  const auto experts = static_cast<int64_t>(downs.size());
  Tensor ids = operands.expert_ids;
  const bool can_read_ids = !at::isTensorSubclassLike(ids) && !ids.is_meta();
  if (can_read_ids) {
    check_expert_ids(ids, experts);
  } else {  // The lookup checks their range.
    ids = at::arange(experts + 1, ids.options()).index_select(0, ids.flatten()).view_as(ids);
  }
  const at::ScalarType sum_type = c10::promoteTypes(input.scalar_type(), at::kFloat);
  const Tensor weights = operands.expert_weights.to(sum_type);
  Tensor output = input.new_zeros_symint({input.sym_size(0), operands.down_weight.sym_size(1)},
                                         input.options().dtype(sum_type));
  for (int64_t expert = 0; expert < experts; ++expert) {
    const auto own = [&](const Tensor& bias) { return bias.defined() ? bias[expert] : bias; };
    const auto run = [&](const Tensor& rows) {
      const Tensor hidden = linear_forward(rows, gate_ups[expert], own(operands.gate_up_bias));
      return linear_forward(activation.aten_forward(hidden), downs[expert],
                            own(operands.down_bias));
    };
    const Tensor is_other = ids != expert;
    const Tensor scales = weights.masked_fill(is_other, 0).sum(1, /*keepdim=*/true);
    const Tensor is_absent = is_other.all(1, /*keepdim=*/true);
    if (can_read_ids) {
      const Tensor tokens = is_absent.logical_not().nonzero().select(1, 0);
      const Tensor rows = run(input.index_select(0, tokens)) * scales.index_select(0, tokens);
      output = output.index_add(0, tokens, rows);
    } else {
      output = output + run(input.masked_fill(is_absent, 0)).masked_fill(is_absent, 0) * scales;
    }
  }
  return output.to(input.scalar_type());
}

struct Moe : torch::autograd::Function<Moe> {
  static constexpr bool is_traceable = true;
  static constexpr size_t kOperands = 7;

  // Autograd sees only the tensors that are arguments, so they can't come as MoeOperands.
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& gate_up_weight,
                        const Tensor& down_weight, const Tensor& ids, const Tensor& weights,
                        const OptionalTensor& any_gate_up_bias, const OptionalTensor& any_down_bias,
                        const ExpertActivation& activation) {
    const Tensor gate_up_bias = or_undefined(any_gate_up_bias);
    const Tensor down_bias = or_undefined(any_down_bias);
    const auto [output, hidden] = moe_forward(
        {input, gate_up_weight, down_weight, ids, weights, gate_up_bias, down_bias}, activation);
    context->save_for_backward(
        {input, gate_up_weight, down_weight, ids, weights, gate_up_bias, down_bias, hidden});
    auto& data = context->saved_data;
    data["function"] = std::string(activation.function);
    data["gated"] = activation.gated;
    data["interleaved"] = activation.interleaved;
    data["limit"] = activation.limit;
    data["alpha"] = activation.alpha;
    data["up_offset"] = activation.up_offset;
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    const ExpertActivation activation{
        data["function"].toStringView(),    data["gated"].toBool(),   data["interleaved"].toBool(),
        data["limit"].toOptional<double>(), data["alpha"].toDouble(), data["up_offset"].toDouble()};
    const auto operands_in = [](const variable_list& list) {
      return MoeOperands{list[0], list[1], list[2], list[3], list[4], list[5], list[6]};
    };
    if (needs_aten_backward(gradients[0])) {
      variable_list results = gradients_through_aten(
          [&](const variable_list& inputs) { return aten_moe(operands_in(inputs), activation); },
          {saved.begin(), saved.begin() + kOperands}, gradients[0]);
      results.emplace_back();
      return results;
    }
    // needs_input_grad() doesn't count an absent bias.
    const MoeOperands operands = operands_in(saved);
    const bool has_gate_up_bias = operands.gate_up_bias.defined();
    const MoeWanted wanted{
        context->needs_input_grad(0),
        context->needs_input_grad(1),
        context->needs_input_grad(2),
        context->needs_input_grad(4),
        has_gate_up_bias && context->needs_input_grad(5),
        operands.down_bias.defined() && context->needs_input_grad(has_gate_up_bias ? 6 : 5)};
    const auto [input, gate_up_weight, down_weight, weights, gate_up_bias, down_bias] =
        moe_backward(gradients[0], saved[kOperands], operands, activation, wanted);
    return {input, gate_up_weight, down_weight, {}, weights, gate_up_bias, down_bias, {}};
  }
};

Tensor moe(const Tensor& input, const Tensor& gate_up_weight, const Tensor& down_weight,
           const Tensor& expert_ids, const Tensor& expert_weights,
           const OptionalTensor& gate_up_bias, const OptionalTensor& down_bias,
           std::string_view function, bool gated, bool interleaved, std::optional<double> limit,
           double alpha, double up_offset) {
  const ExpertActivation activation{function, gated, interleaved, limit, alpha, up_offset};
  const MoeOperands given{input,
                          gate_up_weight,
                          down_weight,
                          expert_ids,
                          expert_weights,
                          or_undefined(gate_up_bias),
                          or_undefined(down_bias)};
  given.check(activation);
  const at::ScalarType type = matmul_dtype(input);
  const auto parameter = [&](const Tensor& tensor) {
    return tensor.defined() ? as_type(as_saved_operand(tensor), type) : tensor;
  };
  const MoeOperands rows{as_rows(as_type(input, type)), parameter(gate_up_weight),
                         parameter(down_weight),        as_rows(expert_ids),
                         as_rows(expert_weights),       parameter(given.gate_up_bias),
                         parameter(given.down_bias)};
  const Tensor output =
      kernels_cover({rows.input, rows.gate_up_weight, rows.down_weight, rows.expert_weights,
                     rows.gate_up_bias, rows.down_bias})
          ? Moe::apply(rows.input, rows.gate_up_weight, rows.down_weight, rows.expert_ids,
                       rows.expert_weights, if_defined(rows.gate_up_bias),
                       if_defined(rows.down_bias), activation)
          : aten_moe(rows, activation);
  return input.dim() == 2 ? output : with_leading_dims_of(input, output);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_public<moe>(
      library, "moe",
      "(Tensor input, Tensor gate_up_weight, Tensor down_weight, Tensor expert_ids, "
      "Tensor expert_weights, Tensor? gate_up_bias=None, Tensor? down_bias=None, "
      "str activation=\"silu\", bool gated=True, bool interleaved=False, float? limit=None, "
      "float alpha=1.0, float up_offset=0.0) -> Tensor");
}

}  // namespace hotops::ops
