// torch's own kernel for mixed dtypes isn't vectorised, and takes almost three times as long.
#include "core/common/scale_rows.h"

#include "core/common/launch.cuh"
#include "core/common/pack.cuh"

namespace hotops {
namespace {

constexpr int kScaleRowsThreads = 256;

template <class In, class Out>
__global__ void scale_rows_kernel(const In* input, const float* factors, int64_t count,
                                  int64_t width, Out* output) {
  constexpr int N = kPackSize<In, Out>;
  const int64_t at = (int64_t{blockIdx.x} * kScaleRowsThreads + threadIdx.x) * N;
  if (at >= count) return;
  const Floats<N> values = load<N>(input + at);
  const float factor = factors[width == count ? 0 : at / width];
  store(output + at, generate<N>([&](int i) { return values[i] * factor; }));
}

}  // namespace

void scale_rows_cuda(ConstBuffer input, const float* factors, int64_t rows, int64_t width,
                     Buffer output, Stream stream) {
  dispatch<Conversion::kWidenOrNarrow>(input.type, output.type, [&]<class In, class Out>() {
    const int64_t blocks = ceil_div<int64_t>(rows * width, kScaleRowsThreads * kPackSize<In, Out>);
    launch(scale_rows_kernel<In, Out>, {grid_extent(blocks), kScaleRowsThreads}, stream,
           static_cast<const In*>(input.data), factors, rows * width, width,
           static_cast<Out*>(output.data));
  });
}

}  // namespace hotops
