// Cross-entropy of rows of logits against class indices. With z the soft-capped logits, w the class
// weights, t the target, s the label smoothing and C the number of classes:
//
//   q[c] = (1 - s) w[t] [c = t] + s w[c] / C
//   loss = sum of q[c] (lse(z) - z[c]) + z_loss w[t] lse(z)^2, over the denominator
#pragma once

#include <cmath>

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops::nn {

// The logits are those of the classes from `first_class` to `first_class + columns`: all classes,
// unless the vocabulary is sharded. Targets and class weights always refer to all classes.
struct CrossEntropy {
  int64_t rows;
  int64_t columns;
  int64_t row_stride;  // of the logits, and of their gradient
  int64_t first_class;
  int64_t classes;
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
  const float* class_weight_sum;  // over the logits' classes
};

// What the loss needs from a row's logits, or from a shard of them. Value is float in the kernels
// and a tensor of all rows where shards are combined.
template <class Value>
struct RowStatistics {
  Value max;      // of z, but above -inf
  Value exp_sum;  // of exp(z - max)
  Value gap;      // the sum of q (max - z)
  Value q_sum;
};

template <class Value>
struct RowLoss {
  Value loss;
  Value softmax_weight;  // d loss / d z[c] = softmax_weight * softmax(z)[c] - q[c]
};

// From the statistics of all classes.
template <class Value, class Scalar>
HOTOPS_HOST_DEVICE RowLoss<Value> row_loss(const RowStatistics<Value>& row,
                                           const Value& target_weight, Scalar z_loss) {
  using std::log;
  const Value log_sum = log(row.exp_sum);
  const Value lse = row.max + log_sum;
  const Value z_weight = z_loss * target_weight * lse;
  return {row.gap + row.q_sum * log_sum + z_weight * lse, row.q_sum + 2 * z_weight};
}

// d loss / d z[c] = scale * (softmax_factor * exp(z[c] - max) - q[c]).
struct RowGradient {
  float max;
  float softmax_factor;
  float scale;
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

// The forward pass over one shard of the vocabulary.
void cross_entropy_statistics_cuda(const CrossEntropy& problem, CrossEntropyTotals totals,
                                   RowStatistics<float>* statistics, Stream stream);

// `grad_logits` may be the logits.
void cross_entropy_backward_cuda(const CrossEntropy& problem, const RowGradient* gradients,
                                 Upstream upstream, Buffer grad_logits, Stream stream);

// The forward and backward pass in one. The logits, which may start unaligned, are replaced by
// their gradient divided by `row_scales`, which keep float16 gradients from underflowing.
// Unless `float16_scale` is 0, each float16 row holds that multiple of the summed loss's gradient.
void cross_entropy_overwrite_cuda(const CrossEntropy& problem, CrossEntropyTotals totals,
                                  float* losses, float* row_scales, Stream stream,
                                  float float16_scale = 0);

// Multiplies each row of such a gradient by its scale and its upstream gradient.
void cross_entropy_rescale_cuda(Buffer gradient, int64_t rows, int64_t classes,
                                const float* row_scales, Upstream upstream, Stream stream);

// Rounds a linear loss's chunk of tokens up to a size that suits the current device.
int64_t linear_loss_chunk_cuda(int64_t tokens, Stream stream);

}  // namespace hotops::nn
