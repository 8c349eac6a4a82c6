// The GEMM for Hopper GPUs, dense or grouped, of float16 or bfloat16 matrices. Each result is
// summed in float32 by one thread, in a fixed order. kernel.cuh describes how it works.
//
// Only a build that defines HOTOPS_WITH_SM90A has the launchers.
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

template <class Void>
struct Rows {
  Void* data = nullptr;
  int64_t stride = 0;
};

struct Problem {
  DType type;
  Layout layout;
  int m;
  int n;
  int k;
  Rows<const void> a;
  Rows<const void> b;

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

// Whether the current GPU can run these kernels, and may.
bool is_supported_cuda(Stream stream);

void matmul_cuda(const Problem& problem, Rows<void> result, Stream stream);

}  // namespace hotops::gemm
