// Copies several matrices in one launch, each with a change of type and a scale of its own.
#pragma once

#include <span>

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops::nn {

// Its rows are contiguous, and may have any stride and alignment.
template <class AnyBuffer>
struct Matrix {
  AnyBuffer buffer;
  int64_t rows;
  int64_t columns;
  int64_t stride;
};

// The source goes in the target's top left corner, and the rest of the target is zeroed.
struct MatrixCopy {
  Matrix<Buffer> target;
  Matrix<ConstBuffer> source;
  float scale;
};

void copy_matrices_cuda(std::span<const MatrixCopy> copies, Stream stream);

}  // namespace hotops::nn
