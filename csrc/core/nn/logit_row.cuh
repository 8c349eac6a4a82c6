// One token's logits, for a kernel that makes several passes over them.
#pragma once

#include "core/common/pack.cuh"
#include "core/common/thread_group.cuh"
#include "core/nn/logit_row.h"

namespace hotops::nn {

// A class of probability 0 adds nothing to an expectation, even if its value is infinite.
__device__ __forceinline__ float times_probability(float probability, float value) {
  return probability == 0.f ? 0.f : probability * value;
}

// z = factor * u, where u is the logit itself or, with a soft cap, its tanh.
template <class T, bool kStaged>
class LogitRow {
 public:
  static constexpr int N = kPackSize<T>;

  __device__ static const T* start(const Logits& logits, int64_t row) {
    return static_cast<const T*>(logits.values.data) + row * logits.row_stride;
  }

  // Starts the copy to shared memory, as RowReader does.
  __device__ LogitRow(const Logits& logits, int64_t row, const RowSpan<N>& span,
                      int slot_offset = 0)
      : reader_(span, start(logits, row), slot_offset),
        capped_(logits.softcap != 0.f),
        scale_(logits.scale),
        tanh_scale_(capped_ ? logits.scale / logits.softcap : 0.f),
        factor_(capped_ ? logits.softcap : logits.scale) {}

  // The largest logit of this thread.
  __device__ float local_max(const RowSpan<N>& span) const {
    float top = kNegativeInfinity;
    span.for_each([&](auto at) { top = fmaxf(top, max_of(reader_.raw(at))); });
    return top;
  }

  // Call this before shifted().
  __device__ void set_max(float logit) { max_u_ = u(Floats<1>{logit})[0]; }

  template <int M>
  __device__ Floats<M> u(const Floats<M>& x) const {
    if (!capped_) return x;
    return generate<M>([&](int i) { return tanhf(x[i] * tanh_scale_); });
  }

  template <int M>
  __device__ Floats<M> u(Position<M> at) const {
    return u(reader_[at]);
  }

  __device__ float z(float u) const { return factor_ * u; }

  // z - max(z). It is never fused with other arithmetic, so every pass gets the same bits.
  __device__ float shifted(float u) const { return __fmul_rn(__fsub_rn(u, max_u_), factor_); }

  // dz / dx
  __device__ float slope(float u) const { return capped_ ? scale_ * (1.f - u * u) : scale_; }

 private:
  RowReader<T, N, kStaged> reader_;
  bool capped_;
  float scale_;
  float tanh_scale_;
  float factor_;
  float max_u_ = 0.f;
};

// One token's part of a LogitGradient.
template <class T>
struct GradientRow {
  __device__ GradientRow(const LogitGradient& gradient, int64_t row)
      : values(static_cast<T*>(gradient.values) + row * gradient.row_stride),
        upstream(gradient.upstream == nullptr ? 0.f : gradient.upstream[row]),
        entropy_upstream(gradient.entropy_upstream == nullptr ? 0.f
                                                              : gradient.entropy_upstream[row]) {}

  __device__ void zero(const RowSpan<kPackSize<T>>& span) const {
    span.for_each([&]<int M>(Position<M> at) { store(values + at.column, filled<M>(0.f)); });
  }

  T* values;
  float upstream;
  float entropy_upstream;
};

// For a kernel that stages a row of each of `matrices` matrices.
template <class T>
RowPlan plan_logit_rows(int64_t rows, int64_t classes, int matrices) {
  constexpr int kPacksPerThread = 8;
  constexpr int kBlockThreads = 256;
  return plan_row_reduction({rows, classes, kPackSize<T>, matrices}, kPacksPerThread / matrices,
                            kBlockThreads);
}

}  // namespace hotops::nn
