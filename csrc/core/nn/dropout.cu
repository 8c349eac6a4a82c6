// Dropout: one read and one write.
#include "core/nn/dropout.h"

#include "core/common/elementwise.cuh"

namespace hotops::nn {
namespace {

struct Dropout {
  DropoutRule rule;
  const int64_t* seed;

  template <int N>
  __device__ Floats<N> operator()(uint64_t index, const Floats<N>& x) const {
    constexpr int kGroup = DropoutRule::kGroup;
    PhiloxBits bits = philox(__ldg(seed), index / kGroup);
    // A float32 pack is half a group.
    if (N < kGroup && index % kGroup != 0) bits = {{bits.words[2], bits.words[3]}};
    return generate<N>([&](int i) { return x[i] * rule.factor(bits, i); });
  }

  template <int N>
  __device__ Floats<N> operator()(uint64_t index, const Floats<N>& x,
                                  const Floats<N>& addend) const {
    const Floats<N> kept = (*this)(index, x);
    return generate<N>([&](int i) { return kept[i] + addend[i]; });
  }
};

}  // namespace

void dropout_cuda(ConstBuffer input, ConstBuffer addend, Buffer output, int64_t count,
                  double probability, const int64_t* seed, Stream stream) {
  const Dropout dropout{DropoutRule(probability), seed};
  dispatch(input.type, [&]<class T>() {
    if (addend.data == nullptr) return launch_elementwise<T>(dropout, count, stream, output, input);
    launch_elementwise<T>(dropout, count, stream, output, input, addend);
  });
}

}  // namespace hotops::nn
