// Softmax of scale * input along the middle axis of [outer, width, inner]. The output is of the
// input's type, or float32.
#pragma once

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops::nn {

struct SoftmaxShape {
  int64_t outer;
  int64_t width;
  int64_t inner;
  // Above 0, rows come in causal matrices of this many queries, and inner is 1. A matrix's last
  // query sees every key, and each one before it one key fewer.
  int64_t causal_queries;
  float scale;  // above 0

  [[nodiscard]] HOTOPS_HOST_DEVICE int visible_keys(int64_t row) const {
    if (causal_queries == 0) return static_cast<int>(width);
    return static_cast<int>(width - causal_queries + 1 + row % causal_queries);
  }
};

void softmax_forward_cuda(const SoftmaxShape& shape, ConstBuffer input, Buffer output,
                          const AllocateFloats& allocate, Stream stream);

void softmax_backward_cuda(const SoftmaxShape& shape, ConstBuffer grad_output, ConstBuffer output,
                           Buffer grad_input, const AllocateFloats& allocate, Stream stream);

// For contiguous rows of at most 32 values. The two functions above call these.
void softmax_short_forward_cuda(const SoftmaxShape& shape, ConstBuffer input, Buffer output,
                                Stream stream);

void softmax_short_backward_cuda(const SoftmaxShape& shape, ConstBuffer grad_output,
                                 ConstBuffer output, Buffer grad_input, Stream stream);

// For a strided axis. The first two functions call these.
void softmax_columns_forward_cuda(const SoftmaxShape& shape, ConstBuffer input, Buffer output,
                                  const AllocateFloats& allocate, Stream stream);

void softmax_columns_backward_cuda(const SoftmaxShape& shape, ConstBuffer grad_output,
                                   ConstBuffer output, Buffer grad_input,
                                   const AllocateFloats& allocate, Stream stream);

}  // namespace hotops::nn
