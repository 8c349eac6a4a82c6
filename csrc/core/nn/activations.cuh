// The activations and their derivatives. Each is as accurate as a result of type T needs.
#pragma once

#include "core/common/math.cuh"
#include "core/nn/activation.h"

namespace hotops::nn {

struct ValueAndSlope {
  float value;
  float slope;
};

// This form keeps its precision in both tails.
template <class T>
struct SigmoidGate {
  __device__ static ValueAndSlope at(float x) {
    const float decay = exp_for<T>(-fabsf(x));
    const float upper = reciprocal_for<T>(1.f + decay);
    const float lower = decay * upper;
    return {x < 0.f ? lower : upper, lower * upper};
  }
};

// The normal distribution function.
template <class T>
struct ExactGate {
  __device__ static ValueAndSlope at(float x) {
    constexpr float kInverseSqrt2 = 0.7071067811865476f;
    constexpr float kInverseSqrt2Pi = 0.3989422804014327f;
    const float bell = exp_for<T>(-0.5f * x * x);
    if constexpr (std::is_same_v<T, float>) {
      return {0.5f + 0.5f * erff(x * kInverseSqrt2), kInverseSqrt2Pi * bell};
    } else {
      // Abramowitz and Stegun 26.2.17, within 7.5e-8. erff is too slow to keep up with memory.
      const float t = reciprocal_for<T>(1.f + 0.2316419f * fabsf(x));
      const float density = kInverseSqrt2Pi * bell;
      const float tail =
          density * t *
          (0.319381530f +
           t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
      return {x < 0.f ? tail : 1.f - tail, density};
    }
  }
};

// (1 + tanh u) / 2, as the sigmoid of 2u.
template <class T>
struct TanhGate {
  __device__ static ValueAndSlope at(float x) {
    constexpr float kLinear = 2.f * 0.7978845608028654f;
    constexpr float kCubic = kLinear * 0.044715f;
    const ValueAndSlope sigmoid = SigmoidGate<T>::at(x * (kLinear + kCubic * x * x));
    return {sigmoid.value, sigmoid.slope * (kLinear + 3.f * kCubic * x * x)};
  }
};

// SiLU and the GELUs are x times a gate.
template <class Gate>
struct SelfGated {
  __device__ static ValueAndSlope at(float x) {
    const ValueAndSlope gate = Gate::at(x);
    return {x * gate.value, gate.value + x * gate.slope};
  }
};

template <class T>
using Silu = SelfGated<SigmoidGate<T>>;

struct SquaredRelu {
  __device__ static ValueAndSlope at(float x) {
    const float positive = x < 0.f ? 0.f : x;  // Unlike fmaxf, this keeps a NaN.
    return {positive * positive, 2.f * positive};
  }
};

// Calls body.operator()<A>(), where A::at(x) computes the activation.
#pragma nv_exec_check_disable
template <class T, class Body>
HOTOPS_HOST_DEVICE void dispatch_activation(Activation activation, const Body& body) {
  switch (activation) {
    case Activation::kSilu:
      return body.template operator()<Silu<T>>();
    case Activation::kGelu:
      return body.template operator()<SelfGated<ExactGate<T>>>();
    case Activation::kGeluTanh:
      return body.template operator()<SelfGated<TanhGate<T>>>();
    case Activation::kSquaredRelu:
      return body.template operator()<SquaredRelu>();
  }
}

}  // namespace hotops::nn
