// Cross-entropy of rows of logits against class indices. With z the soft-capped logits, w the class
// weights, t the target, s the label smoothing and C the number of classes:
//
//   q[c] = (1 - s) w[t] [c = t] + s w[c] / C
//   loss = sum of q[c] (lse(z) - z[c]) + z_loss w[t] lse(z)^2, over the denominator
#pragma once

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops::nn {

struct CrossEntropy {
  int64_t rows;
  int64_t classes;
  int64_t row_stride;  // of the logits, and of their gradient
  ConstBuffer logits;
  const int64_t* targets;
  const float* class_weights;  // may be absent
  int64_t ignore_index;
  float label_smoothing;
  float z_loss;
  float softcap;  // 0 for none
};

// Device scalars, each of which may be absent.
struct CrossEntropyTotals {
  const float* denominator;
  const float* class_weight_sum;
};

// d loss / d z[c] = share * (softmax_factor * exp(z[c] - top) - q[c]).
struct RowGradient {
  float top;
  float softmax_factor;
  float share;
};

// The gradient that reaches each row's loss: stride 0 for one value, 1 for a value a row.
struct Upstream {
  const float* values;
  int64_t stride;
};

// Writes each row's w[t], or 0 if it is ignored. A target out of range trips an assertion.
void cross_entropy_target_weights_cuda(const CrossEntropy& problem, float* weights, Stream stream);

void cross_entropy_forward_cuda(const CrossEntropy& problem, CrossEntropyTotals totals,
                                float* losses, RowGradient* gradients, Stream stream);

// `grad_logits` may be the logits.
void cross_entropy_backward_cuda(const CrossEntropy& problem, const RowGradient* gradients,
                                 Upstream upstream, Buffer grad_logits, Stream stream);

// Replaces the logits, which may start unaligned, by their gradient over each row's `pending`.
void cross_entropy_overwrite_cuda(const CrossEntropy& problem, CrossEntropyTotals totals,
                                  float* losses, float* pending, Stream stream);

// Multiplies each row of such a gradient by its `pending` and its upstream gradient.
void cross_entropy_rescale_cuda(Buffer gradient, int64_t rows, int64_t classes,
                                const float* pending, Upstream upstream, Stream stream);

// Rounds a linear loss's chunk of tokens up to a size that suits the current device.
int64_t linear_loss_chunk_cuda(int64_t tokens, Stream stream);

}  // namespace hotops::nn
