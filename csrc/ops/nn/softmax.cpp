#include "core/nn/softmax.h"

#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/softmax.h>

#include <limits>

#include "ops/common/device.h"
#include "ops/common/routing.h"
#include "ops/common/saved_output.h"

namespace hotops::ops {
namespace {

constexpr const char* kSoftmaxOp = "softmax";

bool is_kernel_pair(at::ScalarType input, at::ScalarType output) {
  return is_kernel_dtype(input) && (output == input || output == at::kFloat);
}

void check_causal(const at::Tensor& scores, int64_t dim) {
  TORCH_CHECK(scores.dim() >= 2, kSoftmaxOp,
              ": is_causal expects scores of shape [..., queries, keys], ", "but got ",
              scores.sym_sizes());
  TORCH_CHECK(dim == scores.dim() - 1, kSoftmaxOp, ": is_causal expects the last dim, but got dim ",
              dim, " of ", scores.dim());
  TORCH_SYM_CHECK(scores.sym_size(-2).sym_le(scores.sym_size(-1)), kSoftmaxOp,
                  ": is_causal expects no more queries than keys, but got ", scores.sym_sizes());
}

at::Tensor mask_future(const at::Tensor& scores, double value) {
  const c10::SymInt queries = scores.sym_size(-2);
  const c10::SymInt keys = scores.sym_size(-1);
  const at::Tensor future = at::ones_symint({queries, keys}, scores.options().dtype(at::kBool))
                                .triu_symint(keys - queries + 1);
  return scores.masked_fill(future, value);
}

at::Tensor aten_softmax_forward(const at::Tensor& input, int64_t dim, at::ScalarType out_dtype,
                                bool is_causal, double scale) {
  if (!is_causal && scale == 1) return at::softmax(input, dim, out_dtype);
  at::Tensor scores = input.to(c10::promoteTypes(input.scalar_type(), at::kFloat)) * scale;
  if (is_causal) scores = mask_future(scores, -std::numeric_limits<double>::infinity());
  return at::softmax(scores, dim).to(out_dtype);
}

at::Tensor aten_softmax_backward(const at::Tensor& grad_output, const at::Tensor& output,
                                 int64_t dim, at::ScalarType input_dtype, bool is_causal,
                                 double scale) {
  const at::Tensor dy = is_causal ? mask_future(grad_output, 0) : grad_output;
  const at::Tensor gradient =
      at::_softmax_backward_data(dy.to(at::kFloat), output.to(at::kFloat), dim, at::kFloat);
  return (scale == 1 ? gradient : gradient * scale).to(input_dtype);
}

// The kernel's view of the tensor, or nothing where ATen is to run.
std::optional<nn::SoftmaxShape> kernel_shape(const at::Tensor& tensor, int64_t dim,
                                             at::ScalarType input_dtype, at::ScalarType out_dtype,
                                             bool is_causal, double scale) {
  TORCH_CHECK_TYPE(is_kernel_pair(input_dtype, out_dtype), kSoftmaxOp, ": no kernel takes ",
                   input_dtype, " to ", out_dtype);
  dim = at::maybe_wrap_dim(dim, tensor.dim());
  if (is_causal) check_causal(tensor, dim);
  const int64_t width = tensor.dim() == 0 ? 1 : tensor.size(dim);
  if (!tensor.is_cuda() || tensor.numel() == 0 || width > kMaxRowWidth || scale <= 0) {
    return std::nullopt;
  }
  const int64_t outer = c10::multiply_integers(tensor.sizes().slice(0, dim));
  return nn::SoftmaxShape{outer, width, tensor.numel() / (outer * width),
                          is_causal ? tensor.size(-2) : 0, static_cast<float>(scale)};
}

at::Tensor softmax_forward_kernel(const at::Tensor& input, int64_t dim, at::ScalarType out_dtype,
                                  bool is_causal, double scale) {
  const auto shape = kernel_shape(input, dim, input.scalar_type(), out_dtype, is_causal, scale);
  const at::Tensor x = packed(input);
  if (!shape)
    return aten_softmax_forward(x.to(at::kFloat), dim, at::kFloat, is_causal, scale).to(out_dtype);
  at::Tensor output = empty_on(x, x.sizes(), out_dtype);
  Workspace workspace(x);
  on_gpu(x, [&](auto stream) {
    nn::softmax_forward_cuda(*shape, reading(x), writing(output), workspace.allocator(), stream);
  });
  return output;
}

at::Tensor softmax_backward_kernel(const at::Tensor& grad_output, const at::Tensor& output,
                                   int64_t dim, at::ScalarType input_dtype, bool is_causal,
                                   double scale) {
  const auto shape = kernel_shape(output, dim, input_dtype, output.scalar_type(), is_causal, scale);
  check_tensor(kSoftmaxOp, "grad_output", grad_output, output.sizes(), output.scalar_type(),
               output);
  const at::Tensor dy = packed(grad_output);
  const at::Tensor y = packed(output);
  if (!shape) return aten_softmax_backward(dy, y, dim, input_dtype, is_causal, scale);
  at::Tensor grad_input = empty_on(y, y.sizes(), input_dtype);
  Workspace workspace(y);
  on_gpu(y, [&](auto stream) {
    nn::softmax_backward_cuda(*shape, reading(dy), reading(y), writing(grad_input),
                              workspace.allocator(), stream);
  });
  return grad_input;
}

struct Softmax : torch::autograd::Function<Softmax> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, int64_t dim,
                            at::ScalarType out_dtype, bool is_causal, double scale) {
    at::Tensor output = call_helper<softmax_forward_kernel>("hotops::_softmax_forward", input, dim,
                                                            out_dtype, is_causal, scale);
    context->save_for_backward({output});
    SavedOutputGuard::watch(context, output);
    context->saved_data["dim"] = dim;
    context->saved_data["input_dtype"] = input.scalar_type();
    context->saved_data["is_causal"] = is_causal;
    context->saved_data["scale"] = scale;
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::Tensor output = context->get_saved_variables()[0];
    const int64_t dim = context->saved_data["dim"].toInt();
    const at::ScalarType input_dtype = context->saved_data["input_dtype"].toScalarType();
    const bool is_causal = context->saved_data["is_causal"].toBool();
    const double scale = context->saved_data["scale"].toDouble();
    const at::Tensor grad_input =
        needs_aten_backward(gradients[0])
            ? aten_softmax_backward(gradients[0], output, dim, input_dtype, is_causal, scale)
            : call_helper<softmax_backward_kernel>("hotops::_softmax_backward", gradients[0],
                                                   output, dim, input_dtype, is_causal, scale);
    return {grad_input, {}, {}, {}, {}};
  }
};

at::Tensor softmax(const at::Tensor& input, int64_t dim, std::optional<at::ScalarType> dtype,
                   bool is_causal, double scale) {
  dim = at::maybe_wrap_dim(dim, input.dim());
  if (is_causal) check_causal(input, dim);
  const at::ScalarType out_dtype =
      dtype.value_or(autocast_widens(input) ? at::kFloat : input.scalar_type());
  TORCH_CHECK_NOT_IMPLEMENTED(at::isFloatingType(out_dtype), kSoftmaxOp,
                              ": expected a floating-point input or dtype, but got ", out_dtype);
  // As in torch, dtype converts the input first. Widening is left to the kernel.
  const at::Tensor x = is_kernel_pair(input.scalar_type(), out_dtype) ? input : input.to(out_dtype);
  if (!kernels_cover({x})) return aten_softmax_forward(x, dim, out_dtype, is_causal, scale);
  const SavedOutputGuard without_leak;
  return Softmax::apply(x, dim, out_dtype, is_causal, scale);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_public<softmax>(library, kSoftmaxOp,
                         "(Tensor input, int dim, ScalarType? dtype=None, bool is_causal=False, "
                         "float scale=1.0) -> Tensor");
  define_helper<softmax_forward_kernel>(
      library, "_softmax_forward",
      "(Tensor input, int dim, ScalarType out_dtype, bool is_causal, float scale) -> Tensor");
  define_helper<softmax_backward_kernel>(
      library, "_softmax_backward",
      "(Tensor grad_output, Tensor output, int dim, "
      "ScalarType input_dtype, bool is_causal, float scale) -> Tensor");
}

}  // namespace hotops::ops
