// Softmax over rows of at most 32 values. Each thread holds one value of each of a few rows, so
// accesses coalesce at any width, and the reductions are shuffles within a warp.
#include <bit>

#include "core/common/row_reduce.cuh"
#include "core/nn/softmax.h"

namespace hotops::nn {
namespace {

constexpr int kShortThreads = 256;
constexpr int kRows = 4;  // for each thread, whose loads then overlap

// Where a thread's values are. Threads along x share a row.
class ShortRows {
 public:
  __device__ explicit ShortRows(const SoftmaxShape& shape) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = (int64_t{blockIdx.x} * kRows + i) * blockDim.y + threadIdx.y;
      index_[i] = row * shape.width + threadIdx.x;
      exists_[i] = row < shape.outer && threadIdx.x < shape.width;
      visible_[i] = exists_[i] && threadIdx.x < shape.visible_keys(row);
    }
  }

  // Masked keys, and rows past the matrix, read as `absent`.
  template <class T>
  __device__ Floats<kRows> read(const T* matrix, float absent) const {
    return generate<kRows>(
        [&](int i) { return visible_[i] ? static_cast<float>(matrix[index_[i]]) : absent; });
  }

  template <class T, class Value>
  __device__ void write(T* matrix, const Value& value) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (exists_[i]) matrix[index_[i]] = static_cast<T>(visible_[i] ? value(i) : 0.f);
    }
  }

 private:
  int64_t index_[kRows];
  bool exists_[kRows];
  bool visible_[kRows];
};

template <class Op>
__device__ Floats<kRows> along_rows(const Floats<kRows>& values) {
  return RowReducer::across_lanes<Op>(values, blockDim.x);
}

template <class In, class Out>
__global__ void __launch_bounds__(kShortThreads)
    short_forward_kernel(SoftmaxShape shape, const In* input, Out* output) {
  const ShortRows rows(shape);
  const Floats<kRows> x = rows.read(input, kNegativeInfinity);
  const Floats<kRows> maxima = along_rows<Max>(x);
  const Floats<kRows> exponentials =
      generate<kRows>([&](int i) { return exp_for<Out>(x[i] - maxima[i], shape.scale); });
  const Floats<kRows> totals = along_rows<Sum>(exponentials);
  rows.write(output, [&](int i) { return exponentials[i] / totals[i]; });
}

template <class In, class Out>
__global__ void __launch_bounds__(kShortThreads)
    short_backward_kernel(SoftmaxShape shape, const Out* grad_output, const Out* output,
                          In* grad_input) {
  const ShortRows rows(shape);
  const Floats<kRows> dy = rows.read(grad_output, 0.f);
  const Floats<kRows> y = rows.read(output, 0.f);
  const Floats<kRows> dots = along_rows<Sum>(generate<kRows>([&](int i) { return dy[i] * y[i]; }));
  rows.write(grad_input, [&](int i) { return shape.scale * y[i] * (dy[i] - dots[i]); });
}

LaunchShape plan_short_rows(const SoftmaxShape& shape) {
  const unsigned lanes = std::bit_ceil<unsigned>(shape.width);
  const unsigned groups = kShortThreads / lanes;
  return {grid_extent(ceil_div<int64_t>(shape.outer, groups * kRows)), dim3(lanes, groups)};
}

}  // namespace

void softmax_short_forward_cuda(const SoftmaxShape& shape, ConstBuffer input, Buffer output,
                                Stream stream) {
  dispatch<Conversion::kWiden>(input.type, output.type, [&]<class In, class Out>() {
    launch(short_forward_kernel<In, Out>, plan_short_rows(shape), stream, shape,
           static_cast<const In*>(input.data), static_cast<Out*>(output.data));
  });
}

void softmax_short_backward_cuda(const SoftmaxShape& shape, ConstBuffer grad_output,
                                 ConstBuffer output, Buffer grad_input, Stream stream) {
  dispatch<Conversion::kWiden>(grad_input.type, output.type, [&]<class In, class Out>() {
    launch(short_backward_kernel<In, Out>, plan_short_rows(shape), stream, shape,
           static_cast<const Out*>(grad_output.data), static_cast<const Out*>(output.data),
           static_cast<In*>(grad_input.data));
  });
}

}  // namespace hotops::nn
