#include "ops/nn/gated_impl.h"

#include <ATen/ops/cat.h>

#include "core/nn/gated.h"
#include "ops/common/device.h"
#include "ops/common/routing.h"
#include "ops/nn/activation.h"

namespace hotops::ops {
namespace {

using at::Tensor;
using Gradients = std::tuple<Tensor, Tensor, Tensor>;

const char* op_name(std::string_view activation) {
  return activation == "silu" ? "swiglu" : "geglu";
}

std::pair<Tensor, Tensor> gate_and_up(const Tensor& gate, const Tensor& up,
                                      std::string_view activation) {
  if (up.defined()) return {gate, up};
  TORCH_CHECK(gate.dim() >= 1 && gate.sym_size(-1) % 2 == 0, op_name(activation),
              ": without up, expected a last dim of even size to cut in half, but got shape ",
              gate.sym_sizes());
  const c10::SymInt half = gate.sym_size(-1) / 2;
  return {gate.narrow_symint(-1, 0, half), gate.narrow_symint(-1, half, half)};
}

Gradients aten_gated_backward(const Tensor& grad_output, const Tensor& any_gate,
                              const Tensor& any_up, std::string_view activation, bool recompute) {
  const auto [x, up] =
      gate_and_up(any_gate.to(at::kFloat), as_type(any_up, at::kFloat), activation);
  const Tensor dy = grad_output.to(at::kFloat);
  const Tensor active = aten_activation(x, activation);
  const Tensor grad_gate = aten_activation_backward(dy * up, x, activation);
  const auto result = [&](const Tensor& wide) {
    return wide.to(any_gate.scalar_type()).contiguous();
  };
  const Tensor output = recompute ? result(active * up) : Tensor();
  if (!any_up.defined()) return {result(at::cat({grad_gate, dy * active}, -1)), {}, output};
  return {result(grad_gate), result(dy * active), output};
}

// Checked operands, as matrices with contiguous rows. It copies only those that can't be so viewed.
class GatedOperands {
 public:
  GatedOperands(const Tensor& any_gate, const Tensor& any_up, std::string_view activation)
      : activation_(parse_activation(activation)) {
    std::tie(gate, up) = gate_and_up(any_gate, any_up, activation);
    check_kernel_dtype(op_name(activation), "gate", gate.scalar_type());
    check_tensor(op_name(activation), "up", up, gate.sizes(), gate.scalar_type(), gate);
    // One long row is aligned whatever the width.
    const bool flat = any_up.defined() && gate.is_contiguous() && up.is_contiguous();
    width_ = flat ? gate.numel() : gate.size(-1);
  }

  [[nodiscard]] bool on_kernel() const { return gate.is_cuda() && gate.numel() > 0; }

  StridedRows<const void> read(const Tensor& tensor) {
    Tensor matrix = tensor.reshape({-1, width_});
    if (matrix.stride(1) != 1) matrix = matrix.contiguous();
    kept_.push_back(matrix);
    return {matrix.const_data_ptr(), matrix.stride(0)};
  }

  [[nodiscard]] StridedRows<void> write(const Tensor& tensor) const {
    if (!tensor.defined()) return {};
    return {tensor.mutable_data_ptr(), tensor.view({-1, width_}).stride(0)};
  }

  nn::Gated for_kernel(const Tensor& output) {
    return {gate.numel() / width_, width_, dtype_of(gate), activation_, read(gate), read(up),
            write(output)};
  }

  Tensor gate;
  Tensor up;

 private:
  nn::Activation activation_;
  int64_t width_;
  std::vector<Tensor> kept_;
};

Tensor contiguous_like(const Tensor& tensor) {
  return tensor.defined() ? empty_on(tensor, tensor.sizes(), tensor.scalar_type()) : Tensor();
}

Tensor gated_forward_kernel(const Tensor& gate, const OptionalTensor& up,
                            std::string_view activation) {
  GatedOperands operands(gate, or_undefined(up), activation);
  Tensor output = contiguous_like(operands.gate);
  if (!operands.on_kernel()) {
    return output.copy_(aten_gated(operands.gate.to(at::kFloat), operands.up, activation));
  }
  on_gpu(gate, [&](auto stream) { nn::gated_forward_cuda(operands.for_kernel(output), stream); });
  return output;
}

Gradients gated_backward_kernel(const Tensor& grad_output, const Tensor& gate,
                                const OptionalTensor& up, std::string_view activation,
                                bool recompute) {
  GatedOperands operands(gate, or_undefined(up), activation);
  check_tensor(op_name(activation), "grad_output", grad_output, operands.gate.sizes(),
               gate.scalar_type(), gate);
  if (!operands.on_kernel()) {
    return aten_gated_backward(grad_output, gate, or_undefined(up), activation, recompute);
  }
  const Tensor grad_gate = contiguous_like(gate);
  const Tensor grad_up = contiguous_like(or_undefined(up));
  const Tensor output = recompute ? contiguous_like(operands.gate) : Tensor();
  const std::pair parts = gate_and_up(grad_gate, grad_up, activation);
  on_gpu(gate, [&](auto stream) {
    nn::gated_backward_cuda(
        operands.for_kernel(output),
        {operands.read(grad_output), operands.write(parts.first), operands.write(parts.second)},
        stream);
  });
  return {grad_gate, grad_up, output};
}

}  // namespace

Tensor aten_gated(const Tensor& any_gate, const Tensor& any_up, std::string_view activation) {
  const auto [gate, up] = gate_and_up(any_gate, any_up, activation);
  return aten_activation(gate, activation) * up;
}

Tensor gated_forward(const Tensor& gate, const Tensor& up, std::string_view activation) {
  return call_helper<gated_forward_kernel>("hotops::_gated_forward", gate, if_defined(up),
                                           activation);
}

Gradients gated_backward(const Tensor& grad_output, const Tensor& gate, const Tensor& up,
                         std::string_view activation, bool recompute) {
  if (needs_aten_backward(grad_output)) {
    return aten_gated_backward(grad_output, gate, up, activation, recompute);
  }
  return call_helper<gated_backward_kernel>("hotops::_gated_backward", grad_output, gate,
                                            if_defined(up), activation, recompute);
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_helper<gated_forward_kernel>(library, "_gated_forward",
                                      "(Tensor gate, Tensor? up, str activation) -> Tensor");
  define_helper<gated_backward_kernel>(
      library, "_gated_backward",
      "(Tensor grad_output, Tensor gate, Tensor? up, str activation, "
      "bool recompute) -> (Tensor, Tensor, Tensor)");
}

}  // namespace hotops::ops
