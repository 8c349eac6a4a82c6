#include "ops/common/hopper_gemm.h"

#include "ops/common/matmul.h"
#include "ops/common/routing.h"

namespace hotops::ops {
namespace {

using at::Tensor;

// The plain GEMM, for its tests and its benchmark. Dense layers use cuBLAS's.
Tensor hopper_gemm_op(const Tensor& a, const Tensor& b) {
  TORCH_CHECK(has_hopper_gemm(a),
              "_gemm: expected 16-bit matrices on a Hopper GPU, and a build for it");
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2, "_gemm: expected two matrices");
  check_tensor("_gemm", "b", b, {a.size(1), b.size(1)}, a.scalar_type(), a);
  TORCH_CHECK(suits_hopper_gemm(as_stored(a)) && suits_hopper_gemm(as_stored(b)) &&
                  b.size(1) % gemm::kAlignment == 0 && !(is_column_major(a) && is_column_major(b)),
              "_gemm: expected aligned matrices that aren't empty or both column-major");
  return hopper_gemm(a, b, {});
}

}  // namespace

bool has_hopper_gemm([[maybe_unused]] const Tensor& tensor) {
  bool supported = false;
#ifdef HOTOPS_WITH_SM90A
  const at::ScalarType type = tensor.scalar_type();
  if (tensor.is_cuda() && (type == at::kBFloat16 || type == at::kHalf)) {
    on_gpu(tensor, [&](auto stream) { supported = gemm::is_supported_cuda(stream); });
  }
#endif
  return supported;
}

Tensor as_stored(const Tensor& matrices) {
  return is_column_major(matrices) ? matrices.mT() : matrices;
}

bool suits_hopper_gemm(const Tensor& matrices) {
  const int64_t width = matrices.size(-1);
  const int64_t stride = matrices.stride(-2);
  if (matrices.numel() == 0 || matrices.stride(-1) != 1 || !is_aligned(matrices) ||
      width % gemm::kAlignment != 0 || stride % gemm::kAlignment != 0 || stride < width ||
      stride >= gemm::kMaxExtent || matrices.size(-2) > gemm::kMaxExtent) {
    return false;
  }
  return matrices.dim() == 2 ||
         (matrices.stride(0) % stride == 0 &&
          matrices.stride(0) / stride * matrices.size(0) <= gemm::kMaxExtent);
}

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

Tensor hopper_gemm(const Tensor& a, const Tensor& b, const Tensor& ends) {
  const gemm::Problem problem = gemm_problem(a, b, ends);
  Tensor result = empty_product(a, problem);
  on_hopper(a, [&](auto stream) { gemm::matmul_cuda(problem, writing_rows(result), stream); });
  return result;
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_helper<hopper_gemm_op>(library, "_gemm", "(Tensor a, Tensor b) -> Tensor");
}

}  // namespace hotops::ops
