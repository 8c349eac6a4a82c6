// The activation of gated_matmul.h on packs, forward and backward. The function is chosen at run
// time, once for each pack. kPlain means a separate gate and up, with no limit, alpha or offset.
#pragma once

#include "core/common/pack.cuh"
#include "core/nn/activations.cuh"
#include "core/nn/gated_matmul.h"

namespace hotops::nn {

// Two packs of the matmul's result as they are stored, or else the gate and up.
struct PackPair {
  static constexpr int N = gemm::kAlignment;

  Floats<N> first;
  Floats<N> second;

  __device__ PackPair evens_and_odds() const {
    const auto at = [&](int i) { return i < N ? first[i] : second[i - N]; };
    return {generate<N>([&](int i) { return at(2 * i); }),
            generate<N>([&](int i) { return at(2 * i + 1); })};
  }

  __device__ PackPair interleaved() const {
    const auto at = [&](int i) { return i % 2 == 0 ? first[i / 2] : second[i / 2]; };
    return {generate<N>(at), generate<N>([&](int i) { return at(N + i); })};
  }
};

inline bool is_plain(const GatedForm& form) {
  return form.gating == Gating::kSeparate && form.limit == GatedForm{}.limit && form.alpha == 1 &&
         form.up_offset == 0;
}

template <class T, bool kPlain>
class GatedPack {
 public:
  static constexpr int N = PackPair::N;

  // Without a gate, the second pack is ignored.
  __device__ GatedPack(const GatedForm& form, const PackPair& stored)
      : form_(form), hidden_(stored) {
    if (is(Gating::kInterleaved)) hidden_ = stored.evens_and_odds();
    if (is(Gating::kNone)) hidden_.second = filled<N>(1);
    Floats<N> gate = hidden_.first;
    up_ = hidden_.second;
    if constexpr (!kPlain) {
      // Unlike fminf, a comparison keeps a NaN.
      const auto below = [&](float x) { return x > form.limit ? form.limit : x; };
      gate = generate<N>([&](int i) { return form.alpha * below(gate[i]); });
      up_ = generate<N>([&](int i) { return form.up_offset - below(-below(up_[i])); });
    }
    dispatch_activation<T>(form.activation, [&]<class A>() {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const auto [value, slope] = A::at(gate[i]);
        active_[i] = kPlain ? value : value * reciprocal_for<T>(form.alpha);
        slope_[i] = slope;
      }
    });
  }

  __device__ Floats<N> product() const {
    return generate<N>([&](int i) { return active_[i] * up_[i]; });
  }

  // In the order in which the packs were stored.
  __device__ PackPair gradients(const Floats<N>& dy) const {
    const auto unless_clamped = [&](float x, float gradient) {
      return !kPlain && x > form_.limit ? 0.f : gradient;
    };
    const PackPair both{generate<N>([&](int i) {
                          return unless_clamped(hidden_.first[i], dy[i] * up_[i] * slope_[i]);
                        }),
                        generate<N>([&](int i) {
                          return unless_clamped(fabsf(hidden_.second[i]), dy[i] * active_[i]);
                        })};
    return is(Gating::kInterleaved) ? both.interleaved() : both;
  }

 private:
  __device__ bool is(Gating gating) const { return !kPlain && form_.gating == gating; }

  const GatedForm& form_;
  PackPair hidden_;
  Floats<N> up_;
  Floats<N> active_;
  Floats<N> slope_;
};

}  // namespace hotops::nn
