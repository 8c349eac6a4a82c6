// GELU is x times a gate. Forward: one read and one write. Backward: two reads and one write.
#include "core/nn/gelu.h"

#include "core/common/elementwise.cuh"
#include "core/common/math.cuh"

namespace hotops::nn {
namespace {

struct Gate {
  float value;
  float slope;
};

// The normal distribution function.
template <class T>
struct ExactGate {
  __device__ static Gate at(float x) {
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

// (1 + tanh u) / 2, as the sigmoid of 2u, which keeps its precision in the negative tail.
template <class T>
struct TanhGate {
  __device__ static Gate at(float x) {
    constexpr float kLinear = 2.f * 0.7978845608028654f;
    constexpr float kCubic = kLinear * 0.044715f;
    const float argument = x * (kLinear + kCubic * x * x);
    const float decay = exp_for<T>(-fabsf(argument));
    const float upper = reciprocal_for<T>(1.f + decay);
    const float lower = decay * upper;
    return {x < 0.f ? lower : upper, lower * upper * (kLinear + 3.f * kCubic * x * x)};
  }
};

template <class G>
struct Forward {
  template <int N>
  __device__ Floats<N> operator()(int64_t /*index*/, const Floats<N>& x) const {
    return generate<N>([&](int i) { return x[i] * G::at(x[i]).value; });
  }
};

template <class G>
struct Backward {
  template <int N>
  __device__ Floats<N> operator()(int64_t /*index*/, const Floats<N>& dy,
                                  const Floats<N>& x) const {
    return generate<N>([&](int i) {
      const Gate gate = G::at(x[i]);
      return dy[i] * (gate.value + x[i] * gate.slope);
    });
  }
};

template <template <class> class Pass, class... Inputs>
void launch_pass(GeluForm form, int64_t count, Stream stream, Buffer output, Inputs... inputs) {
  dispatch(output.type, [&]<class T>() {
    if (form == GeluForm::kExact) {
      launch_elementwise<T>(Pass<ExactGate<T>>{}, count, stream, output, inputs...);
    } else {
      launch_elementwise<T>(Pass<TanhGate<T>>{}, count, stream, output, inputs...);
    }
  });
}

}  // namespace

void gelu_forward_cuda(ConstBuffer input, Buffer output, int64_t count, GeluForm form,
                       Stream stream) {
  launch_pass<Forward>(form, count, stream, output, input);
}

void gelu_backward_cuda(ConstBuffer grad_output, ConstBuffer input, Buffer grad_input,
                        int64_t count, GeluForm form, Stream stream) {
  launch_pass<Backward>(form, count, stream, grad_input, grad_output, input);
}

}  // namespace hotops::nn
