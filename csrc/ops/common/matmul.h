// Every matmul of our ops goes through here, unless its epilogue is fused (hopper_gemm.h). All but
// the grouped ones run on torch's GEMMs.
#pragma once

#include <ATen/core/Tensor.h>

namespace hotops::ops {

// The dtype in which torch would multiply by this tensor: autocast's, or else its own.
at::ScalarType matmul_dtype(const at::Tensor& tensor);

// The tensor in that dtype. As in torch, an autocast region makes only one copy of a parameter.
at::Tensor as_matmul_operand(const at::Tensor& tensor);

// The same, for a weight that a backward pass will read. As in torch's linear layer, it is a view
// or a copy, and so keeps its values after `weight.data = ...`.
at::Tensor as_saved_operand(const at::Tensor& weight);

// Autograd can differentiate these three. `bias` may be undefined.

at::Tensor gemm(const at::Tensor& a, const at::Tensor& b);                            // a @ b
at::Tensor gemm_plus(const at::Tensor& c, const at::Tensor& a, const at::Tensor& b);  // c + a @ b
at::Tensor linear_forward(const at::Tensor& input, const at::Tensor& weight,
                          const at::Tensor& bias);  // input @ weight.T + bias

// Autograd can't differentiate the rest. A float32 result of 16-bit operands comes straight from
// the GEMM's accumulator on GPUs that can write it.

at::Tensor gemm_as(at::ScalarType dtype, const at::Tensor& a, const at::Tensor& b);

// out = scale * a @ b, or out += that.
void gemm_into(at::Tensor out, const at::Tensor& a, const at::Tensor& b, bool accumulate,
               double scale = 1);

// `out` has the operands' dtype.
void linear_forward_into(at::Tensor out, const at::Tensor& input, const at::Tensor& weight,
                         const at::Tensor& bias);

// Grouped matmuls of operands with one dtype, and any sizes and strides. Group g has the rows from
// ends[g - 1] to ends[g], where `ends` is int32, ascending and on the operands' device. They never
// wait for the GPU.

// rows[group g] @ matrices[g], contiguous. Rows after the last group are left uninitialised.
at::Tensor grouped_gemm(const at::Tensor& rows, const at::Tensor& matrices, const at::Tensor& ends);

// a[group g].T @ b[group g] for each g, contiguous. An empty group gives zeros.
at::Tensor grouped_gemm_over_rows(const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends);

// Whether the matrices are stored column by column, as the transpose of a contiguous tensor is.
bool is_column_major(const at::Tensor& matrices);

// An FP8 matrix. Two operands both have a scale for each row, or both have one scale.
struct ScaledOperand {
  at::Tensor values;
  at::Tensor scales;
};

// out = a @ b.T + bias. Fast accumulation keeps only about 14 bits of the running sum.
void scaled_gemm_into(at::Tensor out, const ScaledOperand& a, const ScaledOperand& b,
                      const at::Tensor& bias, bool fast_accumulation);

}  // namespace hotops::ops
