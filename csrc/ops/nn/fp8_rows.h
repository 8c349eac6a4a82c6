// The FP8 operands of core/nn/fp8.h as tensors. The CPU rounds as the GPU does. All of this runs
// below autograd, on matrices that aren't empty and whose widths are multiples of 16.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <tuple>
#include <utility>

#include "ops/nn/norm_impl.h"

namespace hotops::ops {

struct Fp8Matrix {
  at::Tensor values;  // e4m3, as uint8: not all of torch's tools can handle an FP8 dtype
  at::Tensor scales;  // float32: one for each row, or one for all

  [[nodiscard]] bool defined() const { return values.defined(); }
  [[nodiscard]] at::Tensor dequantized(at::ScalarType type) const;

  void fields(auto& archive) { archive(values, scales); }
};

// Uninitialised. It raises an error for sizes or a GPU that the FP8 matmuls can't take.
Fp8Matrix empty_fp8(const at::Tensor& neighbour, int64_t rows, int64_t width);

at::Tensor as_fp8_bytes(const at::Tensor& floats);

// How much must be added to a size to reach a multiple of 16.
int64_t fp8_padding(int64_t size);
// Pads the last `dims` dims with zeros to such multiples. An undefined tensor stays undefined.
at::Tensor padded_for_fp8(const at::Tensor& tensor, int dims);

// The matrices side by side.
Fp8Matrix quantize_joined(at::TensorList matrices);

// Brings `result` up to date with `matrix`, given the int64 fingerprints of the rows that it was
// made from, and updates those. If `is_new`, neither has been written yet.
void quantize_changed_rows(const Fp8Matrix& result, const at::Tensor& fingerprints,
                           const at::Tensor& matrix, bool is_new);

// These two also give their result unquantised, unless `unquantized` is null.

// `norm_forward` over the last dim, with the rows of its output quantised.
std::tuple<Fp8Matrix, at::Tensor, at::Tensor> quantized_norm(
    const at::Tensor& input, const at::Tensor& residual, const NormParameters& parameters,
    const NormOptions& options, at::ScalarType out_dtype, bool keep_moments,
    at::Tensor* unquantized);

// `gated_forward`, and with `keep_inputs` the gate and up side by side.
std::pair<Fp8Matrix, Fp8Matrix> quantized_gated(const at::Tensor& gate, const at::Tensor& up,
                                                std::string_view activation, bool keep_inputs,
                                                at::Tensor* unquantized);

// The gradients of the gate and up side by side, and with `recompute` their product.
std::pair<Fp8Matrix, Fp8Matrix> quantized_gated_backward(const at::Tensor& grad_output,
                                                         const Fp8Matrix& gate_up,
                                                         std::string_view activation,
                                                         bool recompute);

// `gated_backward`, whose gradients also come quantised, side by side.
std::tuple<Fp8Matrix, at::Tensor, at::Tensor, at::Tensor> gated_backward_with_fp8(
    const at::Tensor& grad_output, const at::Tensor& gate, const at::Tensor& up,
    std::string_view activation, bool recompute);

}  // namespace hotops::ops
