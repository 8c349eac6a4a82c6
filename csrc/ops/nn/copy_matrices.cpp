#include "ops/nn/copy_matrices.h"

#include <ATen/MemoryOverlap.h>

#include "core/nn/copy_matrices.h"
#include "ops/common/device.h"
#include "ops/common/routing.h"

namespace hotops::ops {
namespace {

using at::Tensor;

constexpr const char* kCopyOp = "_copy_matrices";

bool has_contiguous_rows(const Tensor& tensor) {
  return tensor.size(-1) <= 1 || tensor.stride(-1) == 1;
}

template <class AnyBuffer>
nn::Matrix<AnyBuffer> matrix_of(const Tensor& tensor, AnyBuffer buffer) {
  return {buffer, tensor.dim() == 2 ? tensor.size(0) : 1, tensor.size(-1), tensor.stride(0)};
}

void check_copy(const Tensor& target, const Tensor& source, const Tensor& first) {
  check_kernel_dtype(kCopyOp, "a target", target.scalar_type());
  check_kernel_dtype(kCopyOp, "a source", source.scalar_type());
  check_same_device(kCopyOp, "a target", target, first);
  check_same_device(kCopyOp, "a source", source, first);
  TORCH_CHECK((target.dim() == 1 || target.dim() == 2) && source.dim() == target.dim() &&
                  source.size(0) <= target.size(0) && source.size(-1) <= target.size(-1) &&
                  has_contiguous_rows(target),
              kCopyOp, ": expected a vector or matrix that fits in a target with contiguous rows, ",
              "but got ", source.sizes(), " for ", target.sizes(), " with strides ",
              target.strides());
  at::assert_no_internal_overlap(target);
}

void copy_matrices_kernel(at::TensorList targets, at::TensorList sources,
                          at::ArrayRef<double> scales) {
  TORCH_CHECK_VALUE(sources.size() == targets.size() && scales.size() == targets.size(), kCopyOp,
                    ": expected a source and a scale for each of the ", targets.size(),
                    " targets, but got ", sources.size(), " and ", scales.size());
  std::vector<Tensor> readable;
  std::vector<nn::MatrixCopy> copies;
  for (size_t i = 0; i < targets.size(); ++i) {
    const Tensor& target = targets[i];
    const Tensor& source = sources[i];
    check_copy(target, source, targets[0]);
    if (target.is_cuda()) {
      readable.push_back(has_contiguous_rows(source) ? source : source.contiguous());
      copies.push_back({matrix_of(target, writing(target)),
                        matrix_of(readable.back(), reading(readable.back())),
                        static_cast<float>(scales[i])});
      continue;
    }
    if (target.sizes() != source.sizes()) target.zero_();
    target.narrow(0, 0, source.size(0))
        .narrow(-1, 0, source.size(-1))
        .copy_(scales[i] == 1 ? source : source.to(at::kFloat) * scales[i]);
  }
  if (copies.empty()) return;
  on_gpu(targets[0], [&](auto stream) { nn::copy_matrices_cuda(copies, stream); });
}

}  // namespace

void MatrixCopies::add(const Tensor& target, const Tensor& source, double scale) {
  targets_.push_back(target);
  sources_.push_back(source);
  scales_.push_back(scale);
}

Tensor MatrixCopies::copy_of(const Tensor& source, at::ScalarType type) {
  if (!source.defined()) return source;
  if (source.dim() == 2 && !has_contiguous_rows(source) && source.stride(0) == 1) {
    return copy_of(source.t(), type).t();
  }
  Tensor target = empty_on(source, source.sizes(), type);
  add(target, source);
  return target;
}

void MatrixCopies::run() {
  if (targets_.empty()) return;
  call_helper<copy_matrices_kernel>("hotops::_copy_matrices", targets_, sources_, scales_);
  *this = {};
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_helper<copy_matrices_kernel>(
      library, kCopyOp, "(Tensor(a!)[] targets, Tensor[] sources, float[] scales) -> ()");
}

}  // namespace hotops::ops
