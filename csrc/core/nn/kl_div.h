// Each row's divergence between a student's softmax s and a teacher's t, and the entropy of s.
// With the mixture m = (1 - beta) s + beta t:
//
//   beta     divergence                                 its gradient by the student's z
//   0        KL(t || s)                                 s - t
//   1        KL(s || t)                                 s (log(s / t) - KL(s || t))
//   between  beta KL(t || m) + (1 - beta) KL(s || m)    (1 - beta) s (log(s / m) - KL(s || m))
#pragma once

#include "core/common/portability.h"
#include "core/nn/logit_row.h"

namespace hotops::nn {

// A row whose mask is false has results and a gradient of 0.
struct KlDiv {
  int64_t rows;
  int64_t classes;
  Logits student;
  Logits teacher;  // of the student's type
  const bool* mask;
  float teacher_share;  // beta
  float student_share;  // 1 - beta, rounded on its own
  float* divergence;
  float* entropy;  // may be absent
  LogitGradient gradient;
};

void kl_div_cuda(const KlDiv& problem, Stream stream);

}  // namespace hotops::nn
