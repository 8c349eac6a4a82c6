#include "ops/nn/fp8_rows.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <array>
#include <limits>

#include "core/nn/fp8.h"
#include "ops/common/device.h"
#include "ops/nn/activation.h"
#include "ops/nn/gated_impl.h"

namespace hotops::ops {
namespace {

using at::Tensor;

// Whole cache lines, and fewer shapes for cuBLAS to plan when the number of tokens varies.
constexpr int64_t kTokenAlignment = 128;

// Every FP8 operand starts here.
Fp8Matrix empty_fp8(const Tensor& neighbour, int64_t rows, int64_t width) {
  TORCH_CHECK(rows > 0 && width > 0 && width % nn::kFp8Alignment == 0 && width <= kMaxRowWidth,
              "fp8: expected at least one row, of a multiple of 16 up to 2^30 columns, but got ",
              rows, " x ", width);
  if (neighbour.is_cuda()) {
    on_gpu(neighbour, [&](auto stream) {
      const int found = nn::compute_capability_cuda(stream);
      TORCH_CHECK(found >= 89, "fp8=True needs a GPU of compute capability 8.9 or newer, but ",
                  neighbour.device(), " has ", found / 10, ".", found % 10);
    });
  }
  return {empty_on(neighbour, {rows, width}, at::kByte), empty_on(neighbour, {rows}, at::kFloat)};
}

nn::Fp8Output fp8_output(const Fp8Matrix& matrix, int64_t first_row = 0) {
  if (!matrix.defined()) return {};
  return {matrix.values.mutable_data_ptr<uint8_t>() + first_row * matrix.values.size(1),
          matrix.scales.mutable_data_ptr<float>() + first_row};
}

Tensor with_aligned_rows(const Tensor& matrix) {
  const bool suits = matrix.stride(1) == 1 && is_aligned(matrix) &&
                     matrix.stride(0) * matrix.element_size() % kBufferAlignment == 0;
  return suits ? matrix : matrix.clone(at::MemoryFormat::Contiguous);
}

Tensor as_fp8_bytes(const Tensor& floats) { return floats.to(at::kFloat8_e4m3fn).view(at::kByte); }

Tensor times_rows(const Tensor& bytes, const Tensor& factors) {
  return bytes.view(at::kFloat8_e4m3fn).to(at::kFloat) * factors.unsqueeze(1);
}

void quantize_on_cpu(const Fp8Matrix& result, int64_t first_row, const Tensor& matrix) {
  const Tensor x = matrix.to(at::kFloat);
  const Tensor multipliers = x.abs().amax(1).contiguous();
  float* each = multipliers.mutable_data_ptr<float>();
  float* scales = fp8_output(result, first_row).scales;
  for (int64_t row = 0; row < x.size(0); ++row) {
    const nn::RowScale found = nn::row_scale(each[row]);
    scales[row] = found.scale;
    each[row] = found.multiplier;
  }
  result.values.narrow(0, first_row, x.size(0)).copy_(as_fp8_bytes(x * multipliers.unsqueeze(1)));
}

void quantize_into(const Fp8Matrix& result, int64_t first_row, at::TensorList matrices) {
  const Tensor& first = matrices[0];
  const auto joins_first = [&](const Tensor& matrix) {
    return matrix.scalar_type() == first.scalar_type() && matrix.size(1) % nn::kFp8Alignment == 0;
  };
  if (matrices.size() > 1 && (first.is_cpu() || matrices.size() > nn::kFp8MaxParts ||
                              !std::ranges::all_of(matrices, joins_first))) {
    return quantize_into(result, first_row, at::cat(matrices, 1));
  }
  if (first.is_cpu()) return quantize_on_cpu(result, first_row, first);
  nn::Fp8Parts parts{first.size(0), dtype_of(first), {}, {}};
  std::array<Tensor, nn::kFp8MaxParts> kept;
  for (size_t i = 0; i < matrices.size(); ++i) {
    kept[i] = with_aligned_rows(matrices[i]);
    parts.matrices[i] = {kept[i].const_data_ptr(), kept[i].stride(0)};
    parts.widths[i] = static_cast<int>(kept[i].size(1));
  }
  on_gpu(first,
         [&](auto stream) { nn::fp8_quantize_cuda(parts, fp8_output(result, first_row), stream); });
}

// Checks that the matrices can be joined along `dim`, and returns their total size along it.
int64_t joined_extent(at::TensorList matrices, int64_t dim) {
  TORCH_CHECK(!matrices.empty(), "fp8: expected at least one matrix");
  int64_t total = 0;
  for (const Tensor& matrix : matrices) {
    check_kernel_dtype("fp8", "a matrix", matrix.scalar_type());
    check_same_device("fp8", "a matrix", matrix, matrices[0]);
    TORCH_CHECK(matrix.dim() == 2 && matrix.size(1 - dim) == matrices[0].size(1 - dim),
                "fp8: expected matrices that join along dim ", dim, ", but got shapes ",
                matrices[0].sizes(), " and ", matrix.sizes());
    total += matrix.size(dim);
  }
  return total;
}

// The fused kernels serve bfloat16. Other dtypes, and the CPU, take the same steps one by one.
bool has_fused_quantizer(const Tensor& tensor) {
  return tensor.is_cuda() && tensor.scalar_type() == at::kBFloat16;
}

nn::Fp8Output with_unquantized(const Fp8Matrix& matrix, at::IntArrayRef shape,
                               Tensor* unquantized) {
  nn::Fp8Output output = fp8_output(matrix);
  if (unquantized != nullptr) {
    *unquantized = empty_on(matrix.values, shape, at::kBFloat16);
    output.unquantized = unquantized->mutable_data_ptr();
  }
  return output;
}

Fp8Matrix quantize_both(const Tensor& gate, const Tensor& up) {
  return up.defined() ? quantize_joined({gate, up}) : quantize_joined(gate);
}

struct FusedGatedOperands {
  FusedGatedOperands(const Tensor& any_gate, const Tensor& any_up, std::string_view activation)
      : gate(with_aligned_rows(any_up.defined() ? any_gate
                                                : any_gate.slice(1, 0, any_gate.size(1) / 2))),
        up(with_aligned_rows(any_up.defined() ? any_up : any_gate.slice(1, gate.size(1)))),
        args{gate.size(0),
             gate.size(1),
             DType::kBFloat16,
             parse_activation(activation),
             {gate.const_data_ptr(), gate.stride(0)},
             {up.const_data_ptr(), up.stride(0)},
             {}} {
    check_tensor("fp8", "up", up, gate.sizes(), gate.scalar_type(), gate);
  }

  Tensor gate;
  Tensor up;
  nn::Gated args;
};

Tensor transposed_values(const Tensor& values, const Tensor& factors) {
  const int64_t rows = values.size(0);
  const int64_t padded_rows = factors.size(0);
  Tensor output = empty_on(values, {values.size(1), padded_rows}, at::kByte);
  if (values.is_cpu()) {
    output.zero_()
        .narrow(1, 0, rows)
        .copy_(as_fp8_bytes(times_rows(values, factors.narrow(0, 0, rows))).t());
    return output;
  }
  const Tensor input = packed(values);
  on_gpu(input, [&](auto stream) {
    nn::fp8_transpose_cuda({rows, padded_rows, input.size(1), input.const_data_ptr<uint8_t>(),
                            floats_of(factors), output.mutable_data_ptr<uint8_t>()},
                           stream);
  });
  return output;
}

// `b` may be undefined.
std::pair<Fp8Matrix, Fp8Matrix> transposes(const Fp8Matrix& a, const Fp8Matrix& b,
                                           int64_t padded_rows, int64_t copies) {
  struct Operand {
    Tensor row_scales, factors, scale;

    [[nodiscard]] nn::Fp8CommonScale::Operand for_kernel() const {
      if (!scale.defined()) return {};
      return {floats_of(row_scales), factors.mutable_data_ptr<float>(),
              scale.mutable_data_ptr<float>()};
    }
  };
  const auto operand = [&](const Fp8Matrix& matrix, int64_t scales) {
    return Operand{matrix.scales.contiguous(), empty_on(matrix.values, {padded_rows}, at::kFloat),
                   empty_on(matrix.values, {scales}, at::kFloat)};
  };
  const Operand first = operand(a, copies);
  const Operand second = b.defined() ? operand(b, 1) : Operand();
  const nn::Fp8CommonScale common{a.values.size(0), padded_rows, copies, first.for_kernel(),
                                  second.for_kernel()};
  if (a.values.is_cuda()) {
    on_gpu(a.values, [&](auto stream) { nn::fp8_common_scale_cuda(common, stream); });
  } else {
    int largest = std::numeric_limits<int>::min();
    for (int64_t row = 0; row < common.rows; ++row)
      largest = std::max(largest, common.exponent(row));
    common.write(largest, 0, 1);
  }
  return {{transposed_values(a.values, first.factors), first.scale},
          {b.defined() ? transposed_values(b.values, second.factors) : Tensor(), second.scale}};
}

}  // namespace

Tensor Fp8Matrix::dequantized(at::ScalarType type) const {
  Tensor wide = times_rows(values, scales);
  if (type == at::kHalf) {
    // Float16's largest values round up to 65536 in FP8, which would come back as an infinity.
    const float largest = std::numeric_limits<at::Half>::max();
    wide.clamp_(-largest, largest);
  }
  return wide.to(type);
}

Fp8Matrix quantize_joined(at::TensorList matrices) {
  const int64_t width = joined_extent(matrices, 1);
  Fp8Matrix result = empty_fp8(matrices[0], matrices[0].size(0), width);
  quantize_into(result, 0, matrices);
  return result;
}

Fp8Matrix quantize_stacked(at::TensorList matrices) {
  const int64_t rows = joined_extent(matrices, 0);
  Fp8Matrix result = empty_fp8(matrices[0], rows, matrices[0].size(1));
  int64_t first_row = 0;
  for (const Tensor& matrix : matrices) {
    quantize_into(result, first_row, matrix);
    first_row += matrix.size(0);
  }
  return result;
}

std::tuple<Fp8Matrix, Tensor, Tensor> quantized_norm(const Tensor& input, const Tensor& residual,
                                                     const NormParameters& parameters,
                                                     const NormOptions& options,
                                                     at::ScalarType out_dtype, bool keep_moments,
                                                     Tensor* unquantized) {
  if (!has_fused_quantizer(input) || out_dtype != at::kBFloat16 || options.subtract_mean ||
      parameters.bias.defined() || !parameters.weight.defined() ||
      !has_fused_quantizer(parameters.weight)) {
    const auto [output, sum, moments] =
        norm_forward(input, residual, parameters, options, out_dtype, keep_moments);
    if (unquantized != nullptr) *unquantized = output;
    return {quantize_joined(as_rows(output)), sum, moments};
  }
  const int64_t width = input.size(-1);
  const int64_t rows = input.numel() / width;
  const Tensor x = packed(input);
  const Tensor branch = packed(residual);
  const Tensor weight = packed(parameters.weight);
  check_tensor("fp8", "the norm's weight", weight, {width}, out_dtype, x);
  if (branch.defined()) check_tensor("fp8", "residual", branch, x.sizes(), out_dtype, x);
  at::DimVector moments_shape(x.sizes());
  moments_shape.back() = 2;
  const Tensor moments = keep_moments ? empty_on(x, moments_shape, at::kFloat) : Tensor();
  const Tensor sum = branch.defined() ? empty_on(x, x.sizes(), out_dtype) : Tensor();
  const Fp8Matrix output = empty_fp8(x, rows, width);
  on_gpu(x, [&](auto stream) {
    nn::fp8_rms_norm_cuda({{rows, width, false, reading(x), reading(weight),
                            static_cast<float>(options.weight_offset)},
                           {},
                           static_cast<float>(options.eps),
                           {},
                           static_cast<nn::RowMoments*>(writing(moments).data),
                           reading(branch),
                           writing(sum)},
                          with_unquantized(output, x.sizes(), unquantized), stream);
  });
  return {output, sum, moments};
}

std::pair<Fp8Matrix, Fp8Matrix> quantized_gated(const Tensor& gate, const Tensor& up,
                                                std::string_view activation, bool keep_inputs,
                                                Tensor* unquantized) {
  if (!has_fused_quantizer(gate)) {
    const Tensor product = gated_forward(gate, up, activation);
    if (unquantized != nullptr) *unquantized = product;
    return {quantize_joined(product), keep_inputs ? quantize_both(gate, up) : Fp8Matrix()};
  }
  const FusedGatedOperands operands(gate, up, activation);
  const nn::Gated& args = operands.args;
  const Fp8Matrix product = empty_fp8(gate, args.rows, args.width);
  const Fp8Matrix gate_up = keep_inputs ? empty_fp8(gate, args.rows, 2 * args.width) : Fp8Matrix();
  const nn::Fp8Output output = with_unquantized(product, product.values.sizes(), unquantized);
  on_gpu(gate, [&](auto stream) {
    nn::fp8_gated_forward_cuda(args, output, fp8_output(gate_up), stream);
  });
  return {product, gate_up};
}

std::tuple<Fp8Matrix, Tensor, Tensor, Tensor> gated_backward_with_fp8(const Tensor& grad_output,
                                                                      const Tensor& gate,
                                                                      const Tensor& up,
                                                                      std::string_view activation,
                                                                      bool recompute) {
  if (!has_fused_quantizer(gate)) {
    const auto [grad_gate, grad_up, product] =
        gated_backward(grad_output, gate, up, activation, recompute);
    return {quantize_both(grad_gate, grad_up), grad_gate, grad_up, product};
  }
  const FusedGatedOperands operands(gate, up, activation);
  nn::Gated args = operands.args;
  const Tensor dy = packed(grad_output);
  check_tensor("fp8", "grad_output", dy, {args.rows, args.width}, at::kBFloat16, gate);
  const Tensor product = recompute ? empty_on(dy, dy.sizes(), at::kBFloat16) : Tensor();
  args.output = {writing(product).data, args.width};
  const Fp8Matrix quantized = empty_fp8(dy, args.rows, 2 * args.width);
  Tensor joined;
  const nn::Fp8Output output = with_unquantized(quantized, quantized.values.sizes(), &joined);
  on_gpu(dy, [&](auto stream) {
    nn::fp8_gated_backward_cuda(args, dy.const_data_ptr(), output, stream);
  });
  if (!up.defined()) return {quantized, joined, {}, product};
  return {quantized, joined.slice(1, 0, args.width), joined.slice(1, args.width), product};
}

Fp8Matrix quantized_gated_backward(const Tensor& grad_output, const Fp8Matrix& gate_up,
                                   std::string_view activation) {
  if (!has_fused_quantizer(grad_output)) {
    return quantize_joined(std::get<0>(gated_backward(
        grad_output, gate_up.dequantized(grad_output.scalar_type()), {}, activation, false)));
  }
  const Tensor dy = packed(grad_output);
  const Tensor values = packed(gate_up.values);
  const Tensor scales = gate_up.scales.contiguous();
  const int64_t rows = dy.size(0);
  const int64_t width = dy.size(1);
  check_tensor("fp8", "the saved gate and up", values, {rows, 2 * width}, at::kByte, dy);
  Fp8Matrix result = empty_fp8(dy, rows, 2 * width);
  on_gpu(dy, [&](auto stream) {
    nn::fp8_gated_backward_cuda({rows, width, parse_activation(activation), dy.const_data_ptr(),
                                 values.const_data_ptr<uint8_t>(), floats_of(scales)},
                                fp8_output(result), stream);
  });
  return result;
}

Fp8Matrix fp8_transposed(const Fp8Matrix& matrix) {
  const int64_t rows = ceil_div<int64_t>(matrix.values.size(0), nn::kFp8Alignment);
  return transposes(matrix, {}, rows * nn::kFp8Alignment, matrix.values.size(1)).first;
}

std::pair<Fp8Matrix, Fp8Matrix> fp8_transposed_pair(const Fp8Matrix& a, const Fp8Matrix& b) {
  return transposes(a, b, ceil_div(a.values.size(0), kTokenAlignment) * kTokenAlignment, 1);
}

}  // namespace hotops::ops
