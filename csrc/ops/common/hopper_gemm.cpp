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
