// The arithmetic of a norm's backward pass, for a thread's columns of one row.
#pragma once

#include "core/common/pack.cuh"
#include "core/nn/norm.h"

namespace hotops::nn {

// Two sums over a row: dy * weight, and dy * weight * (x - mean).
using RowSums = Floats<2>;

// M values of a row, as both its sums and its gradient need them.
template <int M>
struct RowTerms {
  __device__ Floats<M> grad_input(float rstd, RowSums means) const {
    const float slope = means[1] * rstd * rstd;
    return generate<M>([&](int i) { return (weighted[i] - means[0] - centred[i] * slope) * rstd; });
  }

  Floats<M> weighted;  // dy * weight
  Floats<M> centred;   // x - mean
};

// What a thread keeps of M columns.
template <int M>
struct Columns {
  template <class In>
  __device__ void load_weight(const Norm& norm, int column) {
    const ConstBuffer vector = norm.weight;
    if (vector.data == nullptr) return;
    weight = vector.type == DType::kFloat32
                 ? load_singly<M>(static_cast<const float*>(vector.data) + column)
                 : load_singly<M>(static_cast<const In*>(vector.data) + column);
    weight = generate<M>([&](int i) { return weight[i] + norm.weight_offset; });
  }

  __device__ RowTerms<M> terms_of(const Floats<M>& dy, const Floats<M>& x, float mean) const {
    // The product is rounded alike for all its uses, so that a constant gradient cancels.
    return {generate<M>([&](int i) { return __fmul_rn(dy[i], weight[i]); }),
            generate<M>([&](int i) { return x[i] - mean; })};
  }

  __device__ RowTerms<M> add(const Floats<M>& dy, const Floats<M>& x, RowMoments moments,
                             RowSums& sums) {
    const RowTerms<M> terms = terms_of(dy, x, moments.mean);
#pragma unroll
    for (int i = 0; i < M; ++i) {
      sums[0] += terms.weighted[i];
      sums[1] += terms.weighted[i] * terms.centred[i];
      gradients[0][i] += dy[i] * terms.centred[i] * moments.rstd;
      gradients[1][i] += dy[i];
    }
    return terms;
  }

  Floats<M> weight = filled<M>(1.f);
  Floats<M> gradients[2] = {};  // of the weight and of the bias
};

}  // namespace hotops::nn
