// From lists of tensors, of any devices and dtypes, to the lists that one launch can take.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <vector>

#include "core/optim/precision.h"
#include "ops/common/buffers.h"

namespace hotops::ops {

// A complex value counts as two real ones.
inline optim::Precision precision_of(const char* op, const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  if (type == at::kDouble || type == at::kComplexDouble) return optim::Precision::kFloat64;
  if (type == at::kFloat || type == at::kComplexFloat) return optim::Precision::kFloat32;
  TORCH_CHECK_TYPE(type == at::kHalf || type == at::kBFloat16, op,
                   ": expected float16, bfloat16, float32, float64, complex64 or complex128, but "
                   "got ",
                   type);
  return type == at::kHalf ? optim::Precision::kFloat16 : optim::Precision::kBFloat16;
}

inline int64_t real_count(const at::Tensor& tensor) {
  return tensor.numel() * (tensor.is_complex() ? 2 : 1);
}

// Entries for tensors of one device and precision.
template <class Entry>
struct LaunchList {
  at::Tensor first;
  optim::Precision precision;
  std::vector<Entry> entries;
};

template <class Entry>
void add_to_lists(const char* op, std::vector<LaunchList<Entry>>& lists, const at::Tensor& tensor,
                  const Entry& entry) {
  const optim::Precision precision = precision_of(op, tensor);
  const auto list = std::ranges::find_if(lists, [&](const LaunchList<Entry>& other) {
    return other.precision == precision && other.first.device() == tensor.device();
  });
  if (list != lists.end()) return list->entries.push_back(entry);
  TORCH_CHECK(tensor.is_cpu() || tensor.is_cuda(), op,
              ": expected tensors on the CPU or a CUDA device, but got one on ", tensor.device());
  lists.push_back({tensor, precision, {entry}});
}

// A one-element tensor on the device of `neighbour`. Only a copy to the CPU waits for the GPU.
inline at::Tensor scalar_beside(const char* op, const char* name, const OptionalTensor& scalar,
                                at::ScalarType type, const at::Tensor& neighbour) {
  if (!scalar) return {};
  TORCH_CHECK(scalar->numel() == 1, op, ": expected ", name, " to be one value, but got shape ",
              scalar->sizes());
  return scalar->to(neighbour.device(), type, /*non_blocking=*/!neighbour.is_cpu());
}

}  // namespace hotops::ops
