#include "ops/nn/fp8_rows.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "core/nn/fp8.h"
#include "ops/common/device.h"
#include "ops/nn/activation.h"
#include "ops/nn/gated_impl.h"

namespace hotops::ops {
namespace {

using at::Tensor;

nn::Fp8Output fp8_output(const Fp8Matrix& matrix) {
  if (!matrix.defined()) return {};
  return {matrix.values.mutable_data_ptr<uint8_t>(), matrix.scales.mutable_data_ptr<float>()};
}

Tensor with_aligned_rows(const Tensor& matrix) {
  const bool suits = matrix.stride(1) == 1 && is_aligned(matrix) &&
                     matrix.stride(0) * matrix.element_size() % kBufferAlignment == 0;
  return suits ? matrix : matrix.clone(at::MemoryFormat::Contiguous);
}

void quantize_on_cpu(const Fp8Matrix& result, const Tensor& matrix) {
  const Tensor x = matrix.to(at::kFloat);
  const Tensor multipliers = x.abs().amax(1).contiguous();
  float* each = multipliers.mutable_data_ptr<float>();
  float* scales = fp8_output(result).scales;
  for (int64_t row = 0; row < x.size(0); ++row) {
    const nn::RowScale found = nn::row_scale(each[row]);
    scales[row] = found.scale;
    each[row] = found.multiplier;
  }
  result.values.copy_(as_fp8_bytes(x * multipliers.unsqueeze(1)));
}

// Of a matrix with aligned rows.
Tensor fingerprints_on_cpu(const Tensor& matrix) {
  const auto packs =
      static_cast<uint32_t>(matrix.size(1) * matrix.element_size() / kBufferAlignment);
  Tensor found = empty_on(matrix, {matrix.size(0)}, at::kLong);
  for (int64_t row = 0; row < matrix.size(0); ++row) {
    const std::byte* bytes = static_cast<const std::byte*>(matrix.const_data_ptr()) +
                             row * matrix.stride(0) * matrix.element_size();
    uint64_t sum = 0;
    for (uint32_t pack = 0; pack < packs; ++pack, bytes += kBufferAlignment) {
      std::array<uint64_t, 2> halves{};
      std::memcpy(halves.data(), bytes, kBufferAlignment);
      sum += nn::fingerprint_term(pack, halves[0], halves[1]);
    }
    found.mutable_data_ptr<int64_t>()[row] = static_cast<int64_t>(sum);
  }
  return found;
}

// Matrices of one dtype, as a kernel reads them side by side.
struct AlignedParts {
  explicit AlignedParts(at::TensorList matrices)
      : args{matrices[0].size(0), dtype_of(matrices[0]), {}, {}} {
    for (size_t i = 0; i < matrices.size(); ++i) {
      kept[i] = with_aligned_rows(matrices[i]);
      args.matrices[i] = {kept[i].const_data_ptr(), kept[i].stride(0)};
      args.widths[i] = static_cast<int>(kept[i].size(1));
    }
  }

  std::array<Tensor, nn::kFp8MaxParts> kept;
  nn::Fp8Parts args;
};

// Checks that the matrices can lie side by side.
int64_t joined_width(at::TensorList matrices) {
  TORCH_CHECK(!matrices.empty(), "fp8: expected at least one matrix");
  int64_t total = 0;
  for (const Tensor& matrix : matrices) {
    check_kernel_dtype("fp8", "a matrix", matrix.scalar_type());
    check_same_device("fp8", "a matrix", matrix, matrices[0]);
    TORCH_CHECK(matrix.dim() == 2 && matrix.size(0) == matrices[0].size(0),
                "fp8: expected matrices of one height, but got shapes ", matrices[0].sizes(),
                " and ", matrix.sizes());
    total += matrix.size(1);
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

}  // namespace

Tensor Fp8Matrix::dequantized(at::ScalarType type) const {
  Tensor wide = values.view(at::kFloat8_e4m3fn).to(at::kFloat) * scales.unsqueeze(1);
  if (type == at::kHalf) {
    // Float16's largest values round up to 65536 in FP8, which would come back as an infinity.
    const float largest = std::numeric_limits<at::Half>::max();
    wide.clamp_(-largest, largest);
  }
  return wide.to(type);
}

Fp8Matrix empty_fp8(const Tensor& neighbour, int64_t rows, int64_t width) {
  TORCH_CHECK(rows > 0 && width > 0 && width % nn::kFp8Alignment == 0 && width <= kMaxRowWidth,
              "fp8: expected at least one row, of a multiple of 16 up to 2^30 columns, but got ",
              rows, " x ", width);
  const int found = gpu_architecture(neighbour).hardware;
  TORCH_CHECK(!neighbour.is_cuda() || found >= 89,
              "fp8=True needs a GPU of compute capability 8.9 or newer, but ", neighbour.device(),
              " has ", found / 10, ".", found % 10);
  return {empty_on(neighbour, {rows, width}, at::kByte), empty_on(neighbour, {rows}, at::kFloat)};
}

Tensor as_fp8_bytes(const Tensor& floats) { return floats.to(at::kFloat8_e4m3fn).view(at::kByte); }

int64_t fp8_padding(int64_t size) { return -size & (nn::kFp8Alignment - 1); }

Tensor padded_for_fp8(const Tensor& tensor, int dims) {
  if (!tensor.defined()) return tensor;
  const int64_t columns = fp8_padding(tensor.size(-1));
  const int64_t rows = dims == 2 ? fp8_padding(tensor.size(0)) : 0;
  if (rows != 0) return at::constant_pad_nd(tensor, {0, columns, 0, rows});
  return columns != 0 ? at::constant_pad_nd(tensor, {0, columns}) : tensor;
}

Fp8Matrix quantize_joined(at::TensorList matrices) {
  const int64_t width = joined_width(matrices);
  const Tensor& first = matrices[0];
  const auto joins_first = [&](const Tensor& matrix) {
    return matrix.scalar_type() == first.scalar_type() && matrix.size(1) % nn::kFp8Alignment == 0;
  };
  if (matrices.size() > 1 && (first.is_cpu() || matrices.size() > nn::kFp8MaxParts ||
                              !std::ranges::all_of(matrices, joins_first))) {
    return quantize_joined(at::cat(matrices, 1));
  }
  Fp8Matrix result = empty_fp8(first, first.size(0), width);
  if (first.is_cpu()) {
    quantize_on_cpu(result, first);
  } else {
    const AlignedParts parts(matrices);
    on_gpu(first,
           [&](auto stream) { nn::fp8_quantize_cuda(parts.args, fp8_output(result), stream); });
  }
  return result;
}

void quantize_changed_rows(const Fp8Matrix& result, const Tensor& fingerprints,
                           const Tensor& matrix, bool is_new) {
  const AlignedParts parts(matrix);
  if (matrix.is_cuda()) {
    auto* stored = static_cast<uint64_t*>(fingerprints.mutable_data_ptr());
    return on_gpu(matrix, [&](auto stream) {
      nn::fp8_quantize_changed_cuda({parts.args, stored, is_new}, fp8_output(result), stream);
    });
  }
  const Tensor found = fingerprints_on_cpu(parts.kept[0]);
  if (is_new) {
    quantize_on_cpu(result, matrix);
  } else if (const Tensor rows = (found != fingerprints).nonzero().flatten(); rows.numel() > 0) {
    const Fp8Matrix changed = quantize_joined(matrix.index_select(0, rows));
    result.values.index_copy_(0, rows, changed.values);
    result.scales.index_copy_(0, rows, changed.scales);
  }
  fingerprints.copy_(found);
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

std::pair<Fp8Matrix, Fp8Matrix> quantized_gated_backward(const Tensor& grad_output,
                                                         const Fp8Matrix& gate_up,
                                                         std::string_view activation,
                                                         bool recompute) {
  if (!has_fused_quantizer(grad_output)) {
    const auto [gradients, none, product] = gated_backward(
        grad_output, gate_up.dequantized(grad_output.scalar_type()), {}, activation, recompute);
    return {quantize_joined(gradients), recompute ? quantize_joined(product) : Fp8Matrix()};
  }
  const Tensor dy = packed(grad_output);
  const Tensor values = packed(gate_up.values);
  const Tensor scales = gate_up.scales.contiguous();
  const int64_t rows = dy.size(0);
  const int64_t width = dy.size(1);
  check_tensor("fp8", "the saved gate and up", values, {rows, 2 * width}, at::kByte, dy);
  const Fp8Matrix gradients = empty_fp8(dy, rows, 2 * width);
  const Fp8Matrix product = recompute ? empty_fp8(dy, rows, width) : Fp8Matrix();
  on_gpu(dy, [&](auto stream) {
    nn::fp8_gated_backward_cuda({rows, width, parse_activation(activation), dy.const_data_ptr(),
                                 values.const_data_ptr<uint8_t>(), floats_of(scales)},
                                fp8_output(gradients), fp8_output(product), stream);
  });
  return {gradients, product};
}

}  // namespace hotops::ops
