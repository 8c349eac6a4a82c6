#include "ops/common/gemm_problem.h"

#include "ops/common/buffers.h"
#include "ops/common/matmul.h"

namespace hotops::ops {

using at::Tensor;

StridedRows<const void> reading_rows(const Tensor& matrix) {
  if (!matrix.defined()) return {};
  return {matrix.const_data_ptr(), matrix.dim() > 1 ? matrix.stride(-2) : 0};
}

StridedRows<void> writing_rows(const Tensor& matrix) {
  if (!matrix.defined()) return {};
  return {matrix.mutable_data_ptr(), matrix.stride(-2)};
}

gemm::Problem gemm_problem(const Tensor& a, const Tensor& b, const Tensor& ends) {
  using enum gemm::Layout;
  const auto rows_of = [](const Tensor& matrices) {
    return StridedRows<const void>{matrices.const_data_ptr(),
                                   matrices.stride(is_column_major(matrices) ? -1 : -2)};
  };
  gemm::Problem problem{.type = dtype_of(a),
                        .layout = is_column_major(b) ? kNT : kNN,
                        .m = static_cast<int>(a.size(0)),
                        .n = static_cast<int>(b.size(-1)),
                        .k = static_cast<int>(a.size(1)),
                        .a = rows_of(a),
                        .b = rows_of(b)};
  if (is_column_major(a)) problem.layout = kTN;
  if (ends.defined()) {
    problem.groups = static_cast<int>(ends.size(0));
    problem.ends = ends.const_data_ptr<int32_t>();
  }
  if (b.dim() == 3) problem.b_group_rows = static_cast<int>(b.stride(0) / problem.b.stride);
  return problem;
}

Tensor empty_product(const Tensor& a, const gemm::Problem& problem) {
  return problem.ends != nullptr && problem.layout == gemm::Layout::kTN
             ? a.new_empty({problem.groups, problem.m, problem.n})
             : a.new_empty({problem.m, problem.n});
}

}  // namespace hotops::ops
