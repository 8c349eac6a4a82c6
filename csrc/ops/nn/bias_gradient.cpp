#include "ops/nn/bias_gradient.h"

#include "ops/common/column_sums.h"
#include "ops/common/routing.h"

namespace hotops::ops {
namespace {

at::Tensor column_sums_kernel(const at::Tensor& matrix, at::ScalarType type) {
  constexpr const char* kOp = "_column_sums";
  check_kernel_dtype(kOp, "matrix", matrix.scalar_type());
  check_kernel_dtype(kOp, "dtype", type);
  TORCH_CHECK(matrix.dim() == 2, kOp, ": expected a matrix, but got shape ", matrix.sizes());
  return column_sums(matrix, type);
}

}  // namespace

at::Tensor bias_gradient(const at::Tensor& grad_rows, at::ScalarType type) {
  if (needs_aten_backward(grad_rows)) return grad_rows.sum(0).to(type);
  return call_helper<column_sums_kernel>("hotops::_column_sums", grad_rows, type);
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_helper<column_sums_kernel>(library, "_column_sums",
                                    "(Tensor matrix, ScalarType dtype) -> Tensor");
}

}  // namespace hotops::ops
