#include "ops/common/matmul.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mm.h>

#include <algorithm>

#include "ops/common/device.h"
#include "ops/common/routing.h"

namespace hotops::ops {
namespace {

// Whether torch's GEMMs take `dtype` as the out_dtype of this 16-bit operand.
bool writes_float32(at::ScalarType dtype, const at::Tensor& operand) {
  if (dtype != at::kFloat || !operand.is_cuda()) return false;
  bool supported =
      operand.scalar_type() == at::kHalf && !at::globalContext().allowFP16AccumulationCuBLAS();
  if (operand.scalar_type() == at::kBFloat16) {
    on_gpu(operand, [&](auto stream) { supported = has_bfloat16_matmul_cuda(stream); });
  }
  return supported;
}

constexpr int64_t kMostGroups = 1023;  // in one call of torch's grouped GEMM

// That GEMM takes dense rows that start at multiples of 16 bytes. This pads the last `dims` dims
// with zeros to such sizes, and copies only if it has to.
at::Tensor padded_for_groups(const at::Tensor& tensor, int64_t dims) {
  const int64_t multiple = 16 / tensor.element_size();
  at::DimVector shape(tensor.sizes());
  for (int64_t dim = tensor.dim() - dims; dim < tensor.dim(); ++dim) {
    shape[dim] = (shape[dim] + multiple - 1) / multiple * multiple;
  }
  const bool fits = tensor.sizes() == at::IntArrayRef(shape);
  // is_contiguous() ignores the stride of a single row, which torch's check doesn't.
  if (fits && tensor.is_contiguous() && tensor.stride(-2) == shape.back() && is_aligned(tensor)) {
    return tensor;
  }
  at::Tensor padded = fits ? tensor.new_empty(shape) : tensor.new_zeros(shape);
  padded.narrow(-2, 0, tensor.size(-2)).narrow(-1, 0, tensor.size(-1)).copy_(tensor);
  return padded;
}

// Runs of groups that torch takes in one call.
struct GroupRun {
  int64_t first_group;
  int64_t first_row;
  int64_t rows;
  at::Tensor ends;  // counted from `first_row`
};

std::vector<GroupRun> group_runs(const at::Tensor& ends) {
  const at::Tensor on_host = ends.cpu();
  std::vector<GroupRun> runs;
  int64_t row = 0;
  for (int64_t group = 0; group < ends.size(0); group += kMostGroups) {
    const int64_t count = std::min(kMostGroups, ends.size(0) - group);
    const int64_t end = on_host[group + count - 1].item<int64_t>();
    runs.push_back({group, row, end - row, ends.narrow(0, group, count) - row});
    row = end;
  }
  return runs;
}

// In some releases of torch, the bfloat16 kernel for compute capability 10 and 11 stores stale
// accumulators as the sum over no rows.
bool must_zero_empty_groups([[maybe_unused]] const at::Tensor& operand) {
  int major = 0;
#ifdef HOTOPS_WITH_CUDA
  if (operand.is_cuda() && operand.scalar_type() == at::kBFloat16) {
    C10_CUDA_CHECK(
        cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, operand.get_device()));
  }
#endif
  return major == 10 || major == 11 || portable_only();
}

at::Tensor gemm_of_groups(const at::Tensor& rows, const at::Tensor& matrices,
                          const at::Tensor& ends) {
  if (rows.numel() == 0 || matrices.numel() == 0) {
    return rows.new_zeros({rows.size(0), matrices.size(2)});
  }
  const at::Tensor right = is_column_major(matrices) ? padded_for_groups(matrices.mT(), 2).mT()
                                                     : padded_for_groups(matrices, 2);
  const at::Tensor result = at::_grouped_mm(padded_for_groups(rows, 1), right, ends);
  return result.narrow(1, 0, matrices.size(2)).contiguous();
}

at::Tensor gemm_over_groups(const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends) {
  if (a.numel() == 0 || b.numel() == 0) return a.new_zeros({ends.size(0), a.size(1), b.size(1)});
  // Only in this layout may a group have any number of rows.
  const at::Tensor result =
      at::_grouped_mm(padded_for_groups(a, 1).t(), padded_for_groups(b, 1), ends);
  if (must_zero_empty_groups(a)) {
    const at::Tensor starts = at::cat({ends.new_zeros({1}), ends.slice(0, 0, -1)});
    result.masked_fill_((starts == ends).view({-1, 1, 1}), 0);
  }
  return result.narrow(1, 0, a.size(1)).narrow(2, 0, b.size(1)).contiguous();
}

}  // namespace

at::ScalarType matmul_dtype(const at::Tensor& tensor) {
  const bool is_cast = autocast_enabled(tensor) && is_kernel_dtype(tensor.scalar_type());
  return is_cast ? at::autocast::get_autocast_dtype(tensor.device().type()) : tensor.scalar_type();
}

at::Tensor as_matmul_operand(const at::Tensor& tensor) {
  const at::ScalarType type = matmul_dtype(tensor);
  if (type == tensor.scalar_type()) return tensor;
  return at::autocast::cached_cast(type, tensor, tensor.device().type());
}

at::Tensor as_saved_operand(const at::Tensor& weight) {
  const at::Tensor operand = as_matmul_operand(weight);
  return operand.is_same(weight) && at::GradMode::is_enabled() ? weight.alias() : operand;
}

at::Tensor gemm(const at::Tensor& a, const at::Tensor& b) { return a.mm(b); }

at::Tensor gemm_plus(const at::Tensor& c, const at::Tensor& a, const at::Tensor& b) {
  return c.addmm(a, b);
}

at::Tensor linear_forward(const at::Tensor& input, const at::Tensor& weight,
                          const at::Tensor& bias) {
  return at::linear(input, weight, if_defined(bias));
}

at::Tensor gemm_as(at::ScalarType dtype, const at::Tensor& a, const at::Tensor& b) {
  return writes_float32(dtype, a) ? at::mm(a, b, dtype) : a.mm(b).to(dtype);
}

void gemm_into(at::Tensor out, const at::Tensor& a, const at::Tensor& b, bool accumulate,
               double scale) {
  const at::ScalarType dtype = out.scalar_type();
  const int beta = accumulate ? 1 : 0;
  if (writes_float32(dtype, a)) {
    at::addmm_out(out, out, a, b, dtype, beta, scale);
  } else {
    out.addmm_(as_type(a, dtype), as_type(b, dtype), beta, scale);
  }
}

void linear_forward_into(at::Tensor out, const at::Tensor& input, const at::Tensor& weight,
                         const at::Tensor& bias) {
  bias.defined() ? at::addmm_out(out, bias, input, weight.t()) : at::mm_out(out, input, weight.t());
}

at::Tensor grouped_gemm(const at::Tensor& rows, const at::Tensor& matrices,
                        const at::Tensor& ends) {
  if (ends.size(0) <= kMostGroups) return gemm_of_groups(rows, matrices, ends);
  at::Tensor result = rows.new_empty({rows.size(0), matrices.size(2)});
  for (const GroupRun& run : group_runs(ends)) {
    result.narrow(0, run.first_row, run.rows)
        .copy_(gemm_of_groups(rows.narrow(0, run.first_row, run.rows),
                              matrices.narrow(0, run.first_group, run.ends.size(0)), run.ends));
  }
  return result;
}

at::Tensor grouped_gemm_over_rows(const at::Tensor& a, const at::Tensor& b,
                                  const at::Tensor& ends) {
  if (ends.size(0) <= kMostGroups) return gemm_over_groups(a, b, ends);
  at::Tensor result = a.new_empty({ends.size(0), a.size(1), b.size(1)});
  for (const GroupRun& run : group_runs(ends)) {
    result.narrow(0, run.first_group, run.ends.size(0))
        .copy_(gemm_over_groups(a.narrow(0, run.first_row, run.rows),
                                b.narrow(0, run.first_row, run.rows), run.ends));
  }
  return result;
}

bool is_column_major(const at::Tensor& matrices) {
  return matrices.stride(-2) == 1 && matrices.stride(-1) != 1;
}

void scaled_gemm_into(at::Tensor out, const ScaledOperand& a, const ScaledOperand& b,
                      const at::Tensor& bias, bool fast_accumulation) {
  const at::Tensor row_scales = a.scales.view({-1, 1});
  const at::Tensor column_scales = b.scales.view({1, -1});
  if (out.is_cuda()) {
    at::_scaled_mm_out(out, a.values, b.values.t(), row_scales, column_scales, if_defined(bias), {},
                       out.scalar_type(), fast_accumulation);
    return;
  }
  // torch's CPU kernel takes only one scale for each operand.
  at::Tensor sums = a.values.to(at::kFloat).mm(b.values.to(at::kFloat).t());
  sums.mul_(row_scales * column_scales);
  out.copy_(bias.defined() ? sums.add_(bias) : sums);
}

}  // namespace hotops::ops
