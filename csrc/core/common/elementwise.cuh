// The kernel of every elementwise op: each thread handles one pack.
#pragma once

#include "core/common/launch.cuh"
#include "core/common/pack.cuh"

namespace hotops {

template <class T, class Op, class... Inputs>
__global__ void elementwise_kernel(Op op, int64_t count, T* output, const Inputs*... inputs) {
  constexpr int N = kPackSize<T>;
  const int64_t at = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * N;
  if (at + N <= count) return store(output + at, op(at, load<N>(inputs + at)...));
  if (at >= count) return;

  const auto load_last = [&](const T* input) {
    return generate<N>(
        [&](int i) { return at + i < count ? static_cast<float>(input[at + i]) : 0.f; });
  };
  const Floats<N> results = op(at, load_last(inputs)...);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (at + i < count) output[at + i] = static_cast<T>(results[i]);
  }
}

// output = op(index of the pack's first value, a pack of each input), all of type T.
template <class T, class Op, class... Inputs>
void launch_elementwise(const Op& op, int64_t count, Stream stream, Buffer output,
                        Inputs... inputs) {
  constexpr int kThreads = 256;
  const LaunchShape shape{grid_extent(ceil_div<int64_t>(count, kThreads * kPackSize<T>)), kThreads};
  launch(elementwise_kernel<T, Op, std::conditional_t<true, T, Inputs>...>, shape, stream, op,
         count, static_cast<T*>(output.data), static_cast<const T*>(inputs.data)...);
}

}  // namespace hotops
