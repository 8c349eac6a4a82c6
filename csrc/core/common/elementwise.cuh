// The kernel of every elementwise op: one pass, with each thread's loads in flight together.
#pragma once

#include "core/common/launch.cuh"
#include "core/common/pack.cuh"
#include "core/common/row_plan.cuh"

namespace hotops {

template <class T, int kPacks, class Op, class... Inputs>
__global__ void elementwise_kernel(Op op, int64_t count, T* output, const Inputs*... inputs) {
  constexpr int N = kPackSize<T>;
  const int block_values = kPacks * blockDim.x * N;
  const int64_t start = int64_t{blockIdx.x} * block_values;
  const int width = static_cast<int>(min(count - start, int64_t{block_values}));
  const auto column = [](int pack) -> int { return (pack * blockDim.x + threadIdx.x) * N; };

  if (width < block_values) {
    for (int pack = 0; column(pack) < width; ++pack) {
      const int at = column(pack);
      store(output + start, at, width, op(start + at, load<N>(inputs + start, at, width)...));
    }
    return;
  }
  Pack<T, N> results[kPacks];
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    const int64_t at = start + column(pack);
    results[pack] = narrow<T>(op(at, widen(read_pack<T, N>(inputs + at))...));
  }
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack)
    write_pack(output + start + column(pack), results[pack]);
}

// output = op(index of the pack's first value, a pack of each input), all of type T.
template <class T, class Op, class... Inputs>
void launch_elementwise(const Op& op, int64_t count, Stream stream, Buffer output,
                        Inputs... inputs) {
  const int threads = tuning("T_ETHREADS", 256);
  const int packs = tuning("T_EPACKS", 2);
  const LaunchShape shape{grid_extent(ceil_div<int64_t>(count, threads * packs * kPackSize<T>)),
                          dim3(threads)};
  launch(packs == 1   ? elementwise_kernel<T, 1, Op, std::conditional_t<true, T, Inputs>...>
         : packs == 2 ? elementwise_kernel<T, 2, Op, std::conditional_t<true, T, Inputs>...>
                      : elementwise_kernel<T, 4, Op, std::conditional_t<true, T, Inputs>...>,
         shape, stream, op, count, static_cast<T*>(output.data),
         static_cast<const T*>(inputs.data)...);
}

}  // namespace hotops
