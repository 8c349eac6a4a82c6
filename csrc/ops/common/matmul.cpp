#include "ops/common/matmul.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_scaled_mm.h>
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
  if (operand.scalar_type() == at::kBFloat16) {
    return gpu_architecture(operand).hardware >= 80 && !portable_only();
  }
  return operand.scalar_type() == at::kHalf && !at::globalContext().allowFP16AccumulationCuBLAS();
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
