#include "core/ngram/gate.h"

#include "ops/common/column_sums.h"
#include "ops/common/device.h"
#include "ops/common/routing.h"
#include "ops/ngram/layer_kernels.h"

namespace hotops::ops {
namespace {

using at::Tensor;

constexpr const char* kGateOp = "engram_gate";
constexpr int64_t kSlopes = sizeof(ngram::GateSlopes) / sizeof(float);

void check_gate_operands(const Tensor& hidden, const Tensor& key, const Tensor& gain) {
  TORCH_CHECK(gain.dim() == 2 && hidden.dim() >= 2 && key.sym_sizes() == hidden.sym_sizes() &&
                  hidden.sym_sizes().slice(hidden.dim() - 2) == gain.sym_sizes(),
              kGateOp,
              ": expected hidden and key of shape [..., branches, d] and a gain of shape "
              "[branches, d], but got ",
              hidden.sym_sizes(), ", ", key.sym_sizes(), " and ", gain.sym_sizes());
  TORCH_CHECK_TYPE(
      hidden.is_floating_point() && key.is_floating_point() && gain.is_floating_point(), kGateOp,
      ": expected floating-point hidden, key and gain, but got ", hidden.scalar_type(), ", ",
      key.scalar_type(), " and ", gain.scalar_type());
  check_same_device(kGateOp, "key", key, hidden);
  check_same_device(kGateOp, "gain", gain, hidden);
}

Tensor aten_gate(const Tensor& hidden, const Tensor& key, const Tensor& gain, double eps) {
  const at::ScalarType wide =
      c10::promoteTypes(c10::promoteTypes(hidden.scalar_type(), key.scalar_type()), at::kFloat);
  const auto normed = [&](const Tensor& any) {
    const Tensor x = any.to(wide);
    return x * (x.square().mean(-1, /*keepdim=*/true) + eps).rsqrt();
  };
  // The width may be symbolic, so get it as a tensor by summing ones.
  const Tensor width = gain.new_ones_symint(gain.sym_sizes(), gain.options().dtype(wide)).sum(-1);
  const Tensor score = (normed(hidden) * normed(key) * gain.to(wide)).sum(-1) * width.rsqrt();
  return (score.abs().clamp_min(ngram::kSmallestScore).sqrt() * score.sign()).sigmoid();
}

// Checked operands, in the form that the kernels read.
struct GateOperands {
  GateOperands(const Tensor& any_hidden, const Tensor& any_key, const Tensor& any_gain)
      : hidden(packed(any_hidden)), key(packed(any_key)), gain(packed(any_gain)) {
    check_gate_operands(hidden, key, gain);
    check_on_kernel(kGateOp, key, gain.numel());
    check_tensor(kGateOp, "hidden", hidden, key.sizes(),
                 hidden.scalar_type() == at::kFloat ? at::kFloat : key.scalar_type(), key);
    check_tensor(kGateOp, "gain", gain, gain.sizes(), at::kFloat, key);
    rows = key.sizes().slice(0, key.dim() - 1);
    slopes_shape.assign(rows.begin(), rows.end());
    slopes_shape.push_back(kSlopes);
  }

  [[nodiscard]] ngram::Gate for_kernel() const {
    return {key.numel() / gain.numel(),
            static_cast<int>(gain.size(0)),
            static_cast<int>(gain.size(1)),
            reading(hidden),
            reading(key),
            floats_of(gain)};
  }

  Tensor hidden;
  Tensor key;
  Tensor gain;
  at::IntArrayRef rows;
  at::DimVector slopes_shape;
};

std::tuple<Tensor, Tensor> gate_forward_kernel(const Tensor& hidden, const Tensor& key,
                                               const Tensor& gain, double eps) {
  const GateOperands operands(hidden, key, gain);
  const Tensor gates = empty_on(key, operands.rows, at::kFloat);
  const Tensor slopes = empty_on(key, operands.slopes_shape, at::kFloat);
  on_gpu(key, [&](auto stream) {
    ngram::gate_forward_cuda(operands.for_kernel(), static_cast<float>(eps),
                             gates.mutable_data_ptr<float>(),
                             static_cast<ngram::GateSlopes*>(slopes.mutable_data_ptr()), stream);
  });
  return {gates, slopes};
}

std::tuple<Tensor, Tensor, Tensor> gate_backward_kernel(const Tensor& any_grad_gates,
                                                        const Tensor& any_slopes,
                                                        const Tensor& hidden, const Tensor& key,
                                                        const Tensor& gain) {
  const GateOperands operands(hidden, key, gain);
  check_tensor(kGateOp, "grad_gates", any_grad_gates, operands.rows, at::kFloat, key);
  check_tensor(kGateOp, "slopes", any_slopes, operands.slopes_shape, at::kFloat, key);
  const Tensor grad_gates = any_grad_gates.contiguous();
  const Tensor slopes = any_slopes.contiguous();
  const Tensor grad_hidden = empty_on(key, key.sizes(), hidden.scalar_type());
  const Tensor grad_key = empty_on(key, key.sizes(), key.scalar_type());
  const Tensor partials = empty_partials(gain, operands.for_kernel().tokens);
  on_gpu(key, [&](auto stream) {
    ngram::gate_backward_cuda(
        operands.for_kernel(),
        {floats_of(grad_gates), static_cast<const ngram::GateSlopes*>(slopes.const_data_ptr()),
         writing(grad_hidden), writing(grad_key), static_cast<int>(partials.size(0)),
         partials.mutable_data_ptr<float>()},
        stream);
  });
  return {grad_hidden, grad_key, column_sums(partials, at::kFloat)};
}

struct Gate : torch::autograd::Function<Gate> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& hidden, const Tensor& key,
                        const Tensor& gain, double eps) {
    auto [gates, slopes] =
        call_helper<gate_forward_kernel>("hotops::_engram_gate_forward", hidden, key, gain, eps);
    context->save_for_backward({hidden, key, gain, slopes});
    context->saved_data["eps"] = eps;
    return gates;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    if (needs_aten_backward(gradients[0])) {
      const double eps = context->saved_data["eps"].toDouble();
      const variable_list results = gradients_through_aten(
          [&](const variable_list& x) { return aten_gate(x[0], x[1], x[2], eps); },
          {saved[0], saved[1], saved[2]}, gradients[0]);
      return {results[0], results[1], results[2], {}};
    }
    auto [grad_hidden, grad_key, grad_gain] = call_helper<gate_backward_kernel>(
        "hotops::_engram_gate_backward", gradients[0], saved[3], saved[0], saved[1], saved[2]);
    return {grad_hidden, grad_key, grad_gain, {}};
  }
};

Tensor engram_gate(const Tensor& hidden, const Tensor& key, const Tensor& gain, double eps) {
  check_gate_operands(hidden, key, gain);
  if (!kernels_cover({hidden, key, gain}) || !fits_kernel(key, gain.sym_numel())) {
    return aten_gate(hidden, key, gain, eps);
  }
  const bool same_type = hidden.scalar_type() == key.scalar_type();
  return Gate::apply(same_type ? hidden : hidden.to(at::kFloat), key, gain.to(at::kFloat), eps);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  const std::string operands = "Tensor hidden, Tensor key, Tensor gain";
  define_public<engram_gate>(library, "_engram_gate", "(" + operands + ", float eps) -> Tensor");
  define_helper<gate_forward_kernel>(library, "_engram_gate_forward",
                                     "(" + operands + ", float eps) -> (Tensor, Tensor)");
  define_helper<gate_backward_kernel>(
      library, "_engram_gate_backward",
      "(Tensor grad_gates, Tensor slopes, " + operands + ") -> (Tensor, Tensor, Tensor)");
}

}  // namespace hotops::ops
