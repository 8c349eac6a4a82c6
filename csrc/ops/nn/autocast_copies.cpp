#include "ops/nn/autocast_copies.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/zeros.h>

#include <unordered_map>

namespace hotops::ops {
namespace {

// It keeps no memory alive, but no other tensor can get the address.
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

struct AutocastCopy {
  WeakTensor weight;
  int64_t version;
  WeakTensor copy;
};

// Autocast empties its cache at the end of a region, so one tensor's cached cast stands for it.
std::unordered_map<const c10::TensorImpl*, AutocastCopy>& copies_of_this_region() {
  thread_local const at::Tensor probe = at::zeros({1}, at::kFloat).requires_grad_();
  thread_local at::Tensor region;
  thread_local std::unordered_map<const c10::TensorImpl*, AutocastCopy> copies;
  at::Tensor present = at::autocast::cached_cast(at::kBFloat16, probe, at::kCPU);
  if (!present.is_same(region)) {
    region = std::move(present);
    copies.clear();
  }
  return copies;
}

}  // namespace

at::Tensor autocast_copy(const at::Tensor& weight, at::ScalarType type, MatrixCopies& copies) {
  if (!weight.is_leaf() || !weight.requires_grad()) return copies.copy_of(weight, type);
  auto& known = copies_of_this_region();
  const auto found = known.find(weight.unsafeGetTensorImpl());
  if (found != known.end() && found->second.version == weight._version()) {
    at::Tensor earlier(found->second.copy.lock());
    if (earlier.defined() && earlier.scalar_type() == type) return earlier;
  }
  at::Tensor copy = copies.copy_of(weight, type);
  known.insert_or_assign(weight.unsafeGetTensorImpl(),
                         AutocastCopy{WeakTensor(weight.getIntrusivePtr()), weight._version(),
                                      WeakTensor(copy.getIntrusivePtr())});
  return copy;
}

}  // namespace hotops::ops
