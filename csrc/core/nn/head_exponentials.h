// The cross-entropy of a head's bfloat16 logits, with no pass over them. The head's GEMM stores
// exp(z - shift) in place of each logit z, and each tile's row sums. Those give the loss. One
// value of each row is then changed, at the target, and the row is its gradient up to a factor.
//
// A tile's shift is its largest logit, rounded to a multiple of 64. bfloat16 has the range for
// that, and so all tiles of a row nearly always agree. Where they don't, the row is rescaled.
#pragma once

#include "core/gemm/gemm.h"
#include "core/nn/cross_entropy.h"

namespace hotops::nn {

struct HeadExponentials {
  // Without label smoothing or a cap. The logits' buffer gets the gradient. The GEMM's columns from
  // `classes` on are padding, and get zeros.
  CrossEntropy loss;
  const float* denominator;  // may be absent
  float* losses;
  float* row_factors;
};

// The GEMM is of bfloat16 matrices in Layout::kNT.
void head_exponentials_cuda(const gemm::Problem& problem, const HeadExponentials& args,
                            const AllocateFloats& allocate, Stream stream);

}  // namespace hotops::nn
