// Each row's log-probability of its target and its entropy. With p = softmax(z):
//
//   d log p[t] / d z[c] = [c = t] - p[c]
//   d entropy / d z[c]  = -p[c] (log p[c] + entropy)
#pragma once

#include "core/common/portability.h"
#include "core/nn/logit_row.h"

namespace hotops::nn {

// Whether the target is the first argmax (1 or 0), the mean of z, log(sum of p^2), and log p[t].
inline constexpr int kTokenStatistics = 4;

// Each result may be absent. An ignored row's results and gradient are 0.
struct LogProbs {
  int64_t rows;
  int64_t classes;
  Logits logits;
  const int64_t* targets;  // one out of range trips an assertion
  int64_t ignore_index;
  float* log_probs;
  float* entropy;
  float* statistics;  // [rows, kTokenStatistics]
  LogitGradient gradient;
};

void log_probs_cuda(const LogProbs& problem, Stream stream);

}  // namespace hotops::nn
