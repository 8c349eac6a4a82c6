#include "core/ngram/mix.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/where.h>

#include "ops/common/column_sums.h"
#include "ops/common/device.h"
#include "ops/common/routing.h"
#include "ops/ngram/layer_kernels.h"

namespace hotops::ops {
namespace {

using at::Tensor;

constexpr const char* kMixOp = "engram_mix";

// `taps` and `documents` may be undefined.
struct MixOperands {
  Tensor gates;
  Tensor value;
  Tensor taps;
  Tensor documents;
  int64_t dilation;
  double eps;

  void check() const {
    TORCH_CHECK(gates.dim() == 3 && value.dim() == 3 &&
                    gates.sym_sizes().slice(0, 2) == value.sym_sizes().slice(0, 2),
                kMixOp,
                ": expected gates of shape [batch, seq, branches] and a value of shape "
                "[batch, seq, d], but got ",
                gates.sym_sizes(), " and ", value.sym_sizes());
    TORCH_CHECK_TYPE(gates.is_floating_point() && value.is_floating_point(), kMixOp,
                     ": expected floating-point gates and value, but got ", gates.scalar_type(),
                     " and ", value.scalar_type());
    check_same_device(kMixOp, "gates", gates, value);
    TORCH_CHECK_VALUE(dilation >= 1 && dilation <= kMaxRowWidth, kMixOp,
                      ": expected a dilation from 1 to ", kMaxRowWidth, ", but got ", dilation);
    if (taps.defined()) {
      TORCH_CHECK(
          taps.is_floating_point() && taps.dim() == 3 && taps.sym_size(0) == gates.sym_size(2) &&
              taps.sym_size(1) == value.sym_size(2) && taps.sym_size(2) >= 1,
          kMixOp, ": expected floating-point taps of shape [", gates.sym_size(2), ", ",
          value.sym_size(2), ", kernel], but got ", taps.scalar_type(), " ", taps.sym_sizes());
      check_same_device(kMixOp, "taps", taps, value);
    }
    if (documents.defined()) {
      const at::ScalarType type = documents.scalar_type();
      TORCH_CHECK((type == at::kInt || type == at::kLong) &&
                      documents.sym_sizes() == value.sym_sizes().slice(0, 2),
                  kMixOp, ": expected int32 or int64 documents of shape ",
                  value.sym_sizes().slice(0, 2), ", but got ", type, " ", documents.sym_sizes());
      check_same_device(kMixOp, "documents", documents, value);
    }
  }

  [[nodiscard]] c10::SymInt columns() const { return gates.sym_size(2) * value.sym_size(2); }

  [[nodiscard]] bool has_few_taps() const {
    return !taps.defined() || taps.sym_size(2) <= ngram::kMaxTaps;
  }

  [[nodiscard]] Tensor in_aten() const {
    const at::ScalarType wide = c10::promoteTypes(value.scalar_type(), at::kFloat);
    const Tensor u = gates.to(wide).unsqueeze(3) * value.to(wide).unsqueeze(2);
    if (!taps.defined()) return u.to(value.scalar_type());
    const Tensor normed = u * (u.square().mean(3, /*keepdim=*/true) + eps).rsqrt();
    const Tensor positions = at::arange(value.sym_size(1), value.options().dtype(at::kLong));
    const int64_t last = taps.sym_size(2).guard_int(__FILE__, __LINE__) - 1;
    Tensor z = normed * taps.select(2, last).to(wide);
    for (int64_t back = 1; back <= last; ++back) {
      const Tensor sources = (positions - back * dilation).clamp_min(0);
      Tensor visible = positions.ge(back * dilation).unsqueeze(0);
      if (documents.defined()) visible = visible & documents.index_select(1, sources).eq(documents);
      z = z + at::where(visible.unsqueeze(2).unsqueeze(3), normed.index_select(1, sources), 0) *
                  taps.select(2, last - back).to(wide);
    }
    return (u + at::silu(z)).to(value.scalar_type());
  }

  // A checked copy whose tensors the kernels can read.
  [[nodiscard]] MixOperands readable() const {
    check();
    check_on_kernel(kMixOp, value, columns().expect_int());
    check_tensor(kMixOp, "gates", gates, gates.sizes(), at::kFloat, value);
    if (taps.defined()) check_tensor(kMixOp, "taps", taps, taps.sizes(), at::kFloat, value);
    TORCH_CHECK(has_few_taps(), kMixOp, ": its kernel takes up to ", ngram::kMaxTaps,
                " taps, but got ", taps.size(2));
    // Any dilation beyond the length gives the same result, so clamp it.
    return {packed(gates),
            packed(value),
            packed(taps),
            packed(as_type(documents, at::kLong)),
            std::min(dilation, value.size(1)),
            eps};
  }

  [[nodiscard]] ngram::Mix for_kernel(const Tensor& mean_squares) const {
    return {value.size(0),
            value.size(1),
            static_cast<int>(gates.size(2)),
            static_cast<int>(value.size(2)),
            floats_of(gates),
            reading(value),
            taps.defined() ? static_cast<int>(taps.size(2)) : 0,
            floats_of(taps),
            documents.defined() ? documents.const_data_ptr<int64_t>() : nullptr,
            dilation,
            static_cast<float>(eps),
            mean_squares.mutable_data_ptr<float>()};
  }

  [[nodiscard]] at::DimVector output_shape() const {
    return {value.size(0), value.size(1), gates.size(2), value.size(2)};
  }
};

std::tuple<Tensor, Tensor> mix_forward_kernel(const Tensor& gates, const Tensor& value,
                                              const OptionalTensor& taps,
                                              const OptionalTensor& documents, int64_t dilation,
                                              double eps) {
  const MixOperands operands =
      MixOperands{gates, value, or_undefined(taps), or_undefined(documents), dilation, eps}
          .readable();
  const Tensor output = empty_on(value, operands.output_shape(), value.scalar_type());
  const Tensor mean_squares = empty_on(value, value.sizes().slice(0, 2), at::kFloat);
  on_gpu(value, [&](auto stream) {
    ngram::mix_forward_cuda(operands.for_kernel(mean_squares), writing(output), stream);
  });
  return {output, mean_squares};
}

std::tuple<Tensor, Tensor, Tensor> mix_backward_kernel(const Tensor& grad_output,
                                                       const Tensor& any_mean_squares,
                                                       const Tensor& gates, const Tensor& value,
                                                       const OptionalTensor& taps,
                                                       const OptionalTensor& documents,
                                                       int64_t dilation, double eps) {
  const MixOperands operands =
      MixOperands{gates, value, or_undefined(taps), or_undefined(documents), dilation, eps}
          .readable();
  const at::ScalarType type = value.scalar_type();
  check_tensor(kMixOp, "grad_output", grad_output, operands.output_shape(), type, value);
  check_tensor(kMixOp, "mean_squares", any_mean_squares, value.sizes().slice(0, 2), at::kFloat,
               value);
  const Tensor dy = packed(grad_output);
  const Tensor mean_squares = any_mean_squares.contiguous();
  const ngram::Mix mix = operands.for_kernel(mean_squares);
  const Tensor grad_gates = empty_on(value, gates.sizes(), at::kFloat);
  const Tensor grad_value = empty_on(value, value.sizes(), type);
  const Tensor scratch = taps ? empty_on(value, dy.sizes(), type) : Tensor();
  const Tensor partials = taps ? empty_partials(*taps, mix.chains()) : Tensor();
  on_gpu(value, [&](auto stream) {
    ngram::mix_backward_cuda(
        mix,
        {reading(dy), grad_gates.mutable_data_ptr<float>(), writing(grad_value), writing(scratch),
         taps ? static_cast<int>(partials.size(0)) : 0,
         static_cast<float*>(writing(partials).data)},
        stream);
  });
  return {grad_gates, grad_value, taps ? column_sums(partials, at::kFloat) : Tensor()};
}

struct Mix : torch::autograd::Function<Mix> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& gates, const Tensor& value,
                        const OptionalTensor& taps, const OptionalTensor& documents,
                        int64_t dilation, double eps) {
    auto [output, mean_squares] = call_helper<mix_forward_kernel>(
        "hotops::_engram_mix_forward", gates, value, taps, documents, dilation, eps);
    context->save_for_backward(
        {gates, value, or_undefined(taps), or_undefined(documents), mean_squares});
    context->saved_data["dilation"] = dilation;
    context->saved_data["eps"] = eps;
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const int64_t dilation = context->saved_data["dilation"].toInt();
    const double eps = context->saved_data["eps"].toDouble();
    if (needs_aten_backward(gradients[0])) {
      const variable_list results = gradients_through_aten(
          [&](const variable_list& x) {
            return MixOperands{x[0], x[1], x[2], saved[3], dilation, eps}.in_aten();
          },
          {saved[0], saved[1], saved[2]}, gradients[0]);
      return {results[0], results[1], results[2], {}, {}, {}};
    }
    auto [grad_gates, grad_value, grad_taps] = call_helper<mix_backward_kernel>(
        "hotops::_engram_mix_backward", gradients[0], saved[4], saved[0], saved[1],
        if_defined(saved[2]), if_defined(saved[3]), dilation, eps);
    return {grad_gates, grad_value, grad_taps, {}, {}, {}};
  }
};

Tensor engram_mix(const Tensor& gates, const Tensor& value, const OptionalTensor& taps,
                  const OptionalTensor& documents, int64_t dilation, double eps) {
  const MixOperands operands{gates,    value, or_undefined(taps), or_undefined(documents),
                             dilation, eps};
  operands.check();
  if (!kernels_cover({gates, value, operands.taps}) || !fits_kernel(value, operands.columns()) ||
      !operands.has_few_taps()) {
    return operands.in_aten();
  }
  return Mix::apply(gates.to(at::kFloat), value, if_defined(as_type(operands.taps, at::kFloat)),
                    documents, dilation, eps);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  const std::string operands =
      "Tensor gates, Tensor value, Tensor? taps, Tensor? documents, int dilation, float eps) -> ";
  define_public<engram_mix>(library, "_engram_mix", "(" + operands + "Tensor");
  define_helper<mix_forward_kernel>(library, "_engram_mix_forward",
                                    "(" + operands + "(Tensor, Tensor)");
  define_helper<mix_backward_kernel>(
      library, "_engram_mix_backward",
      "(Tensor grad_output, Tensor mean_squares, " + operands + "(Tensor, Tensor, Tensor)");
}

}  // namespace hotops::ops
