// From tensors to the buffers that the core's launchers take.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <optional>
#include <vector>

#include "core/common/buffer.h"

namespace hotops::ops {

using OptionalTensor = std::optional<at::Tensor>;

inline at::Tensor or_undefined(const OptionalTensor& tensor) {
  return tensor.value_or(at::Tensor());
}

inline OptionalTensor if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

inline at::Tensor as_type(const at::Tensor& tensor, at::ScalarType type) {
  return !tensor.defined() || tensor.scalar_type() == type ? tensor : tensor.to(type);
}

// A matrix whose rows are the last dim.
inline at::Tensor as_rows(const at::Tensor& tensor) {
  if (tensor.dim() == 2) return tensor;
  c10::SymInt rows = 1;
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) rows *= tensor.sym_size(dim);
  return tensor.reshape_symint({rows, tensor.sym_size(-1)});
}

inline bool is_kernel_dtype(at::ScalarType type) {
  return type == at::kFloat || type == at::kHalf || type == at::kBFloat16;
}

inline void check_kernel_dtype(const char* op, const char* name, at::ScalarType type) {
  TORCH_CHECK_TYPE(is_kernel_dtype(type), op, ": expected ", name,
                   " to be float32, float16 or bfloat16, but got ", type);
}

// For a tensor that a helper op reads beside `input`.
inline void check_tensor(const char* op, const char* name, const at::Tensor& tensor,
                         at::IntArrayRef shape, at::ScalarType type, const at::Tensor& input) {
  TORCH_CHECK(
      tensor.sizes() == shape && tensor.scalar_type() == type && tensor.device() == input.device(),
      op, ": expected ", name, " to be ", type, " ", shape, " on ", input.device(), ", but got ",
      tensor.scalar_type(), " ", tensor.sizes(), " on ", tensor.device());
}

inline DType dtype_of(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return DType::kFloat32;
  return tensor.scalar_type() == at::kHalf ? DType::kFloat16 : DType::kBFloat16;
}

// An undefined tensor gives an absent buffer.
inline ConstBuffer reading(const at::Tensor& tensor) {
  return tensor.defined() ? ConstBuffer{tensor.const_data_ptr(), dtype_of(tensor)} : ConstBuffer{};
}

inline const float* floats_of(const at::Tensor& tensor) {
  return static_cast<const float*>(reading(tensor).data);
}

inline Buffer writing(const at::Tensor& tensor) {
  return tensor.defined() ? Buffer{tensor.mutable_data_ptr(), dtype_of(tensor)} : Buffer{};
}

inline bool is_aligned(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kBufferAlignment == 0;
}

// The tensor itself if it is contiguous and aligned (or undefined), and otherwise such a copy.
inline at::Tensor packed(const at::Tensor& tensor) {
  if (!tensor.defined() || (tensor.is_contiguous() && is_aligned(tensor))) return tensor;
  return tensor.clone(at::MemoryFormat::Contiguous);
}

inline at::Tensor empty_on(const at::Tensor& neighbour, at::IntArrayRef shape,
                           at::ScalarType type) {
  return at::empty(shape, neighbour.options().dtype(type));
}

// Temporary device memory for a launcher, from torch's allocator.
class Workspace {
 public:
  explicit Workspace(const at::Tensor& neighbour)
      : options_(neighbour.options().dtype(at::kFloat)) {}

  AllocateFloats allocator() {
    return [this](int64_t count) {
      return tensors_.emplace_back(at::empty({count}, options_)).mutable_data_ptr<float>();
    };
  }

 private:
  at::TensorOptions options_;
  std::vector<at::Tensor> tensors_;
};

}  // namespace hotops::ops
