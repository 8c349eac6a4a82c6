// Softmax along a strided axis. Threads along x take neighbouring columns, so accesses coalesce;
// threads along y share a column. Passes after the first come mostly from the caches.
#include <algorithm>
#include <bit>

#include "core/common/row_reduce.cuh"
#include "core/nn/softmax.h"

namespace hotops::nn {
namespace {

constexpr int kMaxThreads = 1024;

class Column {
 public:
  __device__ explicit Column(const SoftmaxShape& shape) : stride_(shape.inner) {
    const int64_t column = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    const int64_t outer = column / shape.inner;
    start_ = column + outer * (shape.width - 1) * shape.inner;
    width_ = outer < shape.outer ? static_cast<int>(shape.width) : 0;
  }

  // Calls body(index) for this thread's elements.
  template <class Body>
  __device__ void for_each(const Body& body) const {
#pragma unroll 4
    for (int i = threadIdx.y; i < width_; i += blockDim.y) body(start_ + i * stride_);
  }

  template <class Op, class Term>
  __device__ float reduce(const Term& term) const {
    __shared__ float partials[kMaxThreads];
    float total = Op::kIdentity;
    for_each([&](int64_t at) { total = Op::combine(total, term(at)); });
    __syncthreads();
    partials[threadIdx.y * blockDim.x + threadIdx.x] = total;
    __syncthreads();
    total = Op::kIdentity;
    for (int y = 0; y < blockDim.y; ++y) {
      total = Op::combine(total, partials[y * blockDim.x + threadIdx.x]);
    }
    return total;
  }

 private:
  int64_t stride_;
  int64_t start_;
  int width_;
};

template <class In, class Out>
__global__ void __launch_bounds__(kMaxThreads)
    columns_forward_kernel(SoftmaxShape shape, const In* __restrict__ input,
                           Out* __restrict__ output) {
  const Column column(shape);
  const auto x = [&](int64_t at) { return static_cast<float>(input[at]); };
  const float top = column.reduce<Max>(x);
  const auto exponential = [&](int64_t at) { return exp_for<Out>(x(at) - top, shape.scale); };
  const float inverse_total = 1.f / column.reduce<Sum>(exponential);
  column.for_each(
      [&](int64_t at) { output[at] = static_cast<Out>(exponential(at) * inverse_total); });
}

template <class In, class Out>
__global__ void __launch_bounds__(kMaxThreads)
    columns_backward_kernel(SoftmaxShape shape, const Out* __restrict__ grad_output,
                            const Out* __restrict__ output, In* __restrict__ grad_input) {
  const Column column(shape);
  const auto dy = [&](int64_t at) { return static_cast<float>(grad_output[at]); };
  const auto y = [&](int64_t at) { return static_cast<float>(output[at]); };
  const float expected = column.reduce<Sum>([&](int64_t at) { return dy(at) * y(at); });
  column.for_each([&](int64_t at) {
    grad_input[at] = static_cast<In>(shape.scale * y(at) * (dy(at) - expected));
  });
}

LaunchShape plan_columns(const SoftmaxShape& shape) {
  constexpr int64_t kValuesPerThread = 16;
  constexpr int kMinThreads = 256;
  const auto wanted = std::bit_ceil<uint64_t>(ceil_div(shape.width, kValuesPerThread));
  const int sharers = static_cast<int>(std::min<uint64_t>(wanted, kMaxThreads / kWarpSize));
  const int columns = std::max(kWarpSize, kMinThreads / sharers);
  return {grid_extent(ceil_div<int64_t>(shape.outer * shape.inner, columns)),
          dim3(columns, sharers)};
}

}  // namespace

void softmax_columns_forward_cuda(const SoftmaxShape& shape, ConstBuffer input, Buffer output,
                                  Stream stream) {
  dispatch<Conversion::kWiden>(input.type, output.type, [&]<class In, class Out>() {
    launch(columns_forward_kernel<In, Out>, plan_columns(shape), stream, shape,
           static_cast<const In*>(input.data), static_cast<Out*>(output.data));
  });
}

void softmax_columns_backward_cuda(const SoftmaxShape& shape, ConstBuffer grad_output,
                                   ConstBuffer output, Buffer grad_input, Stream stream) {
  dispatch<Conversion::kWiden>(grad_input.type, output.type, [&]<class In, class Out>() {
    launch(columns_backward_kernel<In, Out>, plan_columns(shape), stream, shape,
           static_cast<const Out*>(grad_output.data), static_cast<const Out*>(output.data),
           static_cast<In*>(grad_input.data));
  });
}

}  // namespace hotops::nn
