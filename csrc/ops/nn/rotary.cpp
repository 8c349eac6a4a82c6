#include "ops/nn/rotary.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>

#include "core/nn/rotary.h"
#include "ops/common/device.h"
#include "ops/common/routing.h"
#include "ops/common/without_autocast.h"

namespace hotops::ops {
namespace {

using at::Tensor;
using Pair = std::tuple<Tensor, Tensor>;

constexpr const char* kRotaryOp = "apply_rotary";
// A token's values are counted in 32 bits.
constexpr int64_t kMaxTokenValues = int64_t{1} << 30;

// Returns the table as [batch or 1, 1, seq, width].
Tensor checked_table(const char* name, const Tensor& table, const Tensor& q) {
  TORCH_CHECK_TYPE(table.is_floating_point(), kRotaryOp, ": expected a floating-point ", name,
                   ", but got ", table.scalar_type());
  check_same_device(kRotaryOp, name, table, q);
  Tensor full = table.dim() == 2 ? table.unsqueeze(0) : table;
  if (full.dim() == 3) full = full.unsqueeze(1);
  TORCH_CHECK(full.dim() == 4 && (full.sym_size(0) == q.sym_size(0) || full.sym_size(0) == 1) &&
                  full.sym_size(1) == 1 && full.sym_size(2) == q.sym_size(2) &&
                  full.sym_size(3) <= q.sym_size(3) && full.sym_size(3) % 2 == 0,
              kRotaryOp, ": expected ", name,
              " of shape [seq, width] or [batch, seq, width], with an even width of at most dim, "
              "but got ",
              table.sym_sizes(), " for a q of [batch, heads, seq, dim] = ", q.sym_sizes());
  return full;
}

Pair checked_tables(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin) {
  TORCH_CHECK(q.dim() == 4 && k.dim() == 4 && q.sym_size(0) == k.sym_size(0) &&
                  q.sym_sizes().slice(2) == k.sym_sizes().slice(2),
              kRotaryOp,
              ": expected q and k of shape [batch, heads, seq, dim] that differ in heads alone, "
              "but got ",
              q.sym_sizes(), " and ", k.sym_sizes());
  TORCH_CHECK_TYPE(q.is_floating_point() && k.is_floating_point(), kRotaryOp,
                   ": expected floating-point q and k, but got ", q.scalar_type(), " and ",
                   k.scalar_type());
  check_same_device(kRotaryOp, "k", k, q);
  TORCH_CHECK(cos.sym_sizes() == sin.sym_sizes(), kRotaryOp,
              ": expected cos and sin of one shape, but got ", cos.sym_sizes(), " and ",
              sin.sym_sizes());
  return {checked_table("cos", cos, q), checked_table("sin", sin, q)};
}

// Each pair (a, b) becomes (-b, a).
Tensor quarter_turned(const Tensor& x, bool interleaved) {
  if (interleaved) {
    return at::stack({-x.slice(-1, 1, std::nullopt, 2), x.slice(-1, 0, std::nullopt, 2)}, -1)
        .reshape_symint(x.sym_sizes());
  }
  const c10::SymInt half = x.sym_size(-1) / 2;
  return at::cat({-x.slice_symint(-1, half), x.slice_symint(-1, 0, half)}, -1);
}

Tensor aten_rotated(const Tensor& heads, const Tensor& cos, const Tensor& sin, bool interleaved,
                    bool transposed) {
  // The CPU's autocast would refuse to concatenate its other 16-bit dtype.
  const WithoutAutocast guard;
  const c10::SymInt width = cos.sym_size(-1);
  const Tensor x =
      heads.slice_symint(-1, 0, width).to(c10::promoteTypes(heads.scalar_type(), at::kFloat));
  const Tensor rotated = transposed ? x * cos - quarter_turned(x * sin, interleaved)
                                    : x * cos + quarter_turned(x, interleaved) * sin;
  return at::cat({rotated.to(heads.scalar_type()), heads.slice_symint(-1, width)}, -1);
}

nn::HeadStrides strides_of(const Tensor& tensor) {
  const auto stride = [&](int64_t dim) { return tensor.size(dim) == 1 ? 0 : tensor.stride(dim); };
  return {stride(0), stride(1), stride(2)};
}

Tensor with_contiguous_rows(const Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor : tensor.contiguous();
}

Tensor writable_rows(const Tensor& output) {
  return output.stride(-1) == 1 ? output : empty_on(output, output.sizes(), output.scalar_type());
}

// Its operands have contiguous rows.
void launch_rotary(const Pair& inputs, const Pair& outputs, const Tensor& cos, const Tensor& sin,
                   bool interleaved, bool transposed) {
  const auto heads = [](const Tensor& input, const Tensor& output) {
    return nn::RotatedHeads{static_cast<int>(input.size(1)), input.const_data_ptr(),
                            strides_of(input), output.mutable_data_ptr(), strides_of(output)};
  };
  const Tensor& q = std::get<0>(inputs);
  on_gpu(q, [&](auto stream) {
    nn::rotary_cuda({q.size(0), q.size(2), static_cast<int>(q.size(3)),
                     static_cast<int>(cos.size(3)), dtype_of(q), heads(q, std::get<0>(outputs)),
                     heads(std::get<1>(inputs), std::get<1>(outputs)), reading(cos), reading(sin),
                     strides_of(cos), interleaved, transposed},
                    stream);
  });
}

Pair rotary_kernel(const Tensor& q, const Tensor& k, const Tensor& any_cos, const Tensor& any_sin,
                   bool interleaved, bool transposed) {
  auto [cos, sin] = checked_tables(q, k, any_cos, any_sin);
  check_kernel_dtype(kRotaryOp, "q", q.scalar_type());
  check_tensor(kRotaryOp, "k", k, k.sizes(), q.scalar_type(), q);
  const Tensor q_out = at::empty_like(q);
  const Tensor k_out = at::empty_like(k);
  if (q.numel() + k.numel() == 0) return {q_out, k_out};
  if (!q.is_cuda() || (q.size(1) + k.size(1)) * q.size(3) > kMaxTokenValues) {
    return {q_out.copy_(aten_rotated(q, cos, sin, interleaved, transposed)),
            k_out.copy_(aten_rotated(k, cos, sin, interleaved, transposed))};
  }

  if (cos.scalar_type() != q.scalar_type() || sin.scalar_type() != q.scalar_type()) {
    cos = cos.to(at::kFloat);
    sin = sin.to(at::kFloat);
  }
  if (cos.stride(-1) != 1 || cos.strides() != sin.strides()) {
    cos = cos.contiguous();
    sin = sin.contiguous();
  }
  const Tensor q_rows = writable_rows(q_out);
  const Tensor k_rows = writable_rows(k_out);
  launch_rotary({with_contiguous_rows(q), with_contiguous_rows(k)}, {q_rows, k_rows}, cos, sin,
                interleaved, transposed);
  // A tensor's copy from itself costs nothing.
  return {q_out.copy_(q_rows), k_out.copy_(k_rows)};
}

Pair rotated(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin,
             bool interleaved, bool transposed);

// The backward pass is the transposed rotation, and so can be differentiated in the same way.
struct Rotary : torch::autograd::Function<Rotary> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* context, const Tensor& q, const Tensor& k,
                               const Tensor& cos, const Tensor& sin, bool interleaved,
                               bool transposed) {
    context->save_for_backward({cos, sin});
    context->saved_data["interleaved"] = interleaved;
    context->saved_data["transposed"] = transposed;
    auto [q_out, k_out] = rotate_heads(q, k, cos, sin, interleaved, transposed);
    return {q_out, k_out};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list tables = context->get_saved_variables();
    auto [grad_q, grad_k] = rotated(gradients[0], gradients[1], tables[0], tables[1],
                                    context->saved_data["interleaved"].toBool(),
                                    !context->saved_data["transposed"].toBool());
    return {grad_q, grad_k, {}, {}, {}, {}};
  }
};

Pair rotated(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin,
             bool interleaved, bool transposed) {
  if (!kernels_cover({q, k, cos, sin}) || q.scalar_type() != k.scalar_type() ||
      needs_gradient({cos, sin})) {
    return {aten_rotated(q, cos, sin, interleaved, transposed),
            aten_rotated(k, cos, sin, interleaved, transposed)};
  }
  const variable_list results = Rotary::apply(q, k, cos, sin, interleaved, transposed);
  return {results[0], results[1]};
}

}  // namespace

Pair apply_rotary(const Tensor& q, const Tensor& k, const Tensor& any_cos, const Tensor& any_sin,
                  bool interleaved) {
  const auto [cos, sin] = checked_tables(q, k, any_cos, any_sin);
  return rotated(q, k, cos, sin, interleaved, /*transposed=*/false);
}

Pair rotate_heads(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin,
                  bool interleaved, bool transposed) {
  return call_helper<rotary_kernel>("hotops::_rotary", q, k, cos, sin, interleaved, transposed);
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  const std::string tensors = "(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved";
  define_public<apply_rotary>(library, kRotaryOp, tensors + "=False) -> (Tensor, Tensor)");
  define_helper<rotary_kernel>(library, "_rotary",
                               tensors + ", bool transposed) -> (Tensor, Tensor)");
}

}  // namespace hotops::ops
