// What the log-probability and the divergence kernels read and write. Every row of these matrices
// starts at a multiple of kBufferAlignment.
#pragma once

#include "core/common/buffer.h"

namespace hotops::nn {

// The softmax is that of z = softcap * tanh(scale * x / softcap), for logits x.
struct Logits {
  ConstBuffer values;
  int64_t row_stride;
  float scale;    // above 0
  float softcap;  // 0 for z = scale * x
};

// Asks for the logits' gradient. The upstream gradients have a value a row, or are absent for 0.
struct LogitGradient {
  void* values;  // absent if not wanted; of the logits' type, and may be the logits
  int64_t row_stride;
  const float* upstream;
  const float* entropy_upstream;
};

}  // namespace hotops::nn
