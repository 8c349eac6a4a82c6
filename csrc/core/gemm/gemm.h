// Our GEMMs: one for Hopper GPUs, dense or grouped, and a grouped one for any GPU. Each result is
// summed in float32 by one thread, in a fixed order. kernel.cuh and portable/grouped_matmul.cu
// describe how they work.
#pragma once

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops::gemm {

// Widths and strides are multiples of this many values, and each row starts at a multiple of 16
// bytes.
inline constexpr int kAlignment = 8;
// No size or stride is 0 or above this.
inline constexpr int64_t kMaxExtent = int64_t{1} << 30;

// How the row-major operands A and B are multiplied. These are the three matmuls of a linear layer.
enum class Layout : uint8_t {
  kNT,  // A B^T, for A [m, k] and B [n, k]
  kNN,  // A B, for A [m, k] and B [k, n]
  kTN,  // A^T B, for A [k, m] and B [k, n]
};

// Calls body.operator()<layout>().
template <class Body>
void dispatch_layout(Layout layout, const Body& body) {
  switch (layout) {
    case Layout::kNT:
      return body.template operator()<Layout::kNT>();
    case Layout::kNN:
      return body.template operator()<Layout::kNN>();
    case Layout::kTN:
      return body.template operator()<Layout::kTN>();
  }
}

struct Problem {
  DType type;
  Layout layout;
  int m;
  int n;
  int k;
  StridedRows<const void> a;
  StridedRows<const void> b;

  // Group g has A's rows from ends[g - 1] to ends[g], which are on the device. In kTN it has those
  // rows of B too, and a result of its own. Otherwise its B starts at row g * b_group_rows, and the
  // result's rows after the last group aren't written.
  int groups = 1;
  const int32_t* ends = nullptr;
  int b_group_rows = 0;

  // If present, each tile holds the same columns of two results: for `b`, and for this matrix of
  // the same shape and stride. Only for kNT.
  const void* second_b = nullptr;
};

// For float16 and bfloat16. Only a build that defines HOTOPS_WITH_SM90A has these two.
bool is_supported_cuda(Stream stream);  // whether the current GPU can run the kernels, and may
void matmul_cuda(const Problem& problem, StridedRows<void> result, Stream stream);

// Also for float32, whose widths and strides need only be multiples of 4. It needs `ends`, and
// takes any sizes that fit in an int. bfloat16 and TF32 need kernels built for 8.0 or newer.
void portable_grouped_matmul_cuda(const Problem& problem, StridedRows<void> result, bool uses_tf32,
                                  Stream stream);

}  // namespace hotops::gemm
