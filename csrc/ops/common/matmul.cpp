#include "ops/common/matmul.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mm.h>

#include "ops/common/device.h"
#include "ops/common/routing.h"

namespace hotops::ops {
namespace {

// Whether torch's GEMMs take `dtype` as the out_dtype of this 16-bit operand.
bool writes_float32(at::ScalarType dtype, const at::Tensor& operand) {
  if (dtype != at::kFloat || !operand.is_cuda()) return false;
  bool supported = operand.scalar_type() == at::kHalf;
  if (operand.scalar_type() == at::kBFloat16) {
    on_gpu(operand, [&](auto stream) { supported = has_bfloat16_matmul_cuda(stream); });
  }
  return supported;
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

}  // namespace hotops::ops
