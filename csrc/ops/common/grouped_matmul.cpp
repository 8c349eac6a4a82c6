// The grouped matmuls of matmul.h, each on the fastest kernel that needn't wait for the GPU.
#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>

#include "ops/common/gemm_problem.h"
#include "ops/common/hopper_gemm.h"
#include "ops/common/matmul.h"

namespace hotops::ops {
namespace {

using at::Tensor;

// All the grouped GEMMs take dense rows that start at multiples of 16 bytes. This pads the last
// `dims` dims with zeros to such sizes, and copies only if it has to.
Tensor padded_for_groups(const Tensor& tensor, int64_t dims) {
  const int64_t multiple = 16 / tensor.element_size();
  at::DimVector shape(tensor.sizes());
  for (int64_t dim = tensor.dim() - dims; dim < tensor.dim(); ++dim) {
    shape[dim] = ceil_div(shape[dim], multiple) * multiple;
  }
  const bool fits = tensor.sizes() == at::IntArrayRef(shape);
  // is_contiguous() ignores the stride of a single row, which the GEMMs don't.
  if (fits && tensor.is_contiguous() && tensor.stride(-2) == shape.back() && is_aligned(tensor)) {
    return tensor;
  }
  Tensor padded = fits ? tensor.new_empty(shape) : tensor.new_zeros(shape);
  padded.narrow(-2, 0, tensor.size(-2)).narrow(-1, 0, tensor.size(-1)).copy_(tensor);
  return padded;
}

// The functions below take the operands of gemm_problem(), padded. A second operand of two dims
// makes the groups cut the dim that is summed over.
bool sums_over_groups(const Tensor& b) { return b.dim() == 2; }

bool suits_hopper_groups(const Tensor& a, const Tensor& b) {
  if (!has_hopper_gemm(a)) return false;
  if (sums_over_groups(b)) return b.size(0) <= gemm::kMaxExtent;
  return std::max(a.size(0), b.size(0) * std::max(b.size(1), b.size(2))) <= gemm::kMaxExtent;
}

// Outside bfloat16 on 9.x and 10.x, torch would read the groups' sizes back from the GPU.
bool suits_torchs_groups(const Tensor& a, const Tensor& ends) {
  constexpr int64_t kMostGroups = 1023;
  if (ends.size(0) > kMostGroups || portable_only()) return false;
  const int generation = gpu_architecture(a).hardware / 10;
  return !a.is_cuda() ||
         (a.scalar_type() == at::kBFloat16 && (generation == 9 || generation == 10));
}

Tensor torchs_grouped_gemm(const Tensor& a, const Tensor& b, const Tensor& ends) {
  Tensor result = at::_grouped_mm(a, b, ends);
  // In some releases of torch, a GPU's kernel stores stale accumulators as an empty sum.
  if (sums_over_groups(b)) {
    result.masked_fill_((at::constant_pad_nd(ends, {1, -1}) == ends).view({-1, 1, 1}), 0);
  }
  return result;
}

Tensor portable_grouped_gemm(const Tensor& a, const Tensor& b, const Tensor& ends) {
  const bool has_ampere_types = gpu_architecture(a).code >= 80;
  const bool widens = a.scalar_type() == at::kBFloat16 && !has_ampere_types;
  const Tensor left = widens ? a.to(at::kFloat) : a, right = widens ? b.to(at::kFloat) : b;
  const at::Float32Precision precision =
      at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  const bool uses_tf32 = has_ampere_types && precision == at::Float32Precision::TF32 &&
                         !at::NoTF32Guard::should_disable_tf32();
  const gemm::Problem problem = gemm_problem(left, right, ends);
  const Tensor result = empty_product(left, problem);
  on_gpu(a, [&](auto stream) {
    gemm::portable_grouped_matmul_cuda(problem, writing_rows(result), uses_tf32, stream);
  });
  return result.to(a.scalar_type());
}

Tensor cpu_grouped_gemm(const Tensor& a, const Tensor& b, const Tensor& ends) {
  Tensor result = empty_product(a, gemm_problem(a, b, ends));
  const auto end_of = ends.accessor<int32_t, 1>();
  for (int64_t group = 0; group < ends.size(0); ++group) {
    const auto part = [&](const Tensor& matrix, int64_t dim) {
      return matrix.slice(dim, group > 0 ? end_of[group - 1] : 0, end_of[group]);
    };
    if (sums_over_groups(b)) {
      gemm_into(result[group], part(a, 1), part(b, 0), /*accumulate=*/false);
    } else {
      gemm_into(part(result, 0), part(a, 0), b[group], /*accumulate=*/false);
    }
  }
  return result;
}

Tensor any_grouped_gemm(const Tensor& a, const Tensor& b, const Tensor& ends) {
  if (suits_hopper_groups(a, b)) return hopper_gemm(a, b, ends);
  if (suits_torchs_groups(a, ends)) return torchs_grouped_gemm(a, b, ends);
  return a.is_cuda() ? portable_grouped_gemm(a, b, ends) : cpu_grouped_gemm(a, b, ends);
}

}  // namespace

Tensor grouped_gemm(const Tensor& rows, const Tensor& matrices, const Tensor& ends) {
  const int64_t columns = matrices.size(2);
  if (rows.numel() == 0 || matrices.numel() == 0) return rows.new_zeros({rows.size(0), columns});
  const Tensor right = is_column_major(matrices) ? padded_for_groups(matrices.mT(), 2).mT()
                                                 : padded_for_groups(matrices, 2);
  return any_grouped_gemm(padded_for_groups(rows, 1), right, ends)
      .narrow(1, 0, columns)
      .contiguous();
}

Tensor grouped_gemm_over_rows(const Tensor& a, const Tensor& b, const Tensor& ends) {
  if (a.numel() == 0 || b.numel() == 0) return a.new_zeros({ends.size(0), a.size(1), b.size(1)});
  // Only in this layout may a group of torch's have any number of rows.
  return any_grouped_gemm(padded_for_groups(a, 1).t(), padded_for_groups(b, 1), ends)
      .narrow(1, 0, a.size(1))
      .narrow(2, 0, b.size(1))
      .contiguous();
}

}  // namespace hotops::ops
