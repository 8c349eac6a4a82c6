// Softmax along a strided axis. Threads along x take neighbouring columns, so accesses coalesce;
// threads along y share a column. Passes after the first come mostly from the caches.
//
// When there are too few columns to fill the GPU, each is cut into slices, one a block. A first
// launch then writes each slice's statistics, and a second combines them and writes the result.
#include <algorithm>
#include <bit>
#include <cfloat>

#include "core/common/row_reduce.cuh"
#include "core/nn/softmax.h"

namespace hotops::nn {
namespace {

constexpr int kMaxThreads = 1024;

enum class ColumnPass : uint8_t { kWholeColumns, kSliceStatistics, kSliceResults };

// A thread's part of one slice of a column.
class Column {
 public:
  __device__ explicit Column(const SoftmaxShape& shape)
      : stride_(shape.inner), column_(int64_t{blockIdx.x} * blockDim.x + threadIdx.x) {
    const int64_t outer = column_ / shape.inner;
    const int width = outer < shape.outer ? static_cast<int>(shape.width) : 0;
    const int slice_length = ceil_div<int>(width, gridDim.y);
    start_ = column_ + outer * (shape.width - 1) * shape.inner;
    begin_ = blockIdx.y * slice_length + threadIdx.y;
    end_ = min(width, static_cast<int>(blockIdx.y + 1) * slice_length);
  }

  // Calls body(index) for this thread's elements.
  template <class Body>
  __device__ void for_each(const Body& body) const {
#pragma unroll 4
    for (int i = begin_; i < end_; i += blockDim.y) body(start_ + i * stride_);
  }

  // Of term(index) over this slice's elements.
  template <class Op, class Term>
  __device__ float reduce(const Term& term) const {
    float total = Op::kIdentity;
    for_each([&](int64_t at) { total = Op::combine(total, term(at)); });
    return across_threads<Op>(total);
  }

  // Of term(statistics_index) over the column's slices.
  template <class Op, class Term>
  __device__ float reduce_slices(const Term& term) const {
    float total = Op::kIdentity;
    for (int slice = threadIdx.y; slice < gridDim.y; slice += blockDim.y) {
      total = Op::combine(total, term(statistics_index(slice)));
    }
    return across_threads<Op>(total);
  }

  __device__ int64_t statistics_index(int slice) const {
    return int64_t{slice} * gridDim.x * blockDim.x + column_;
  }

 private:
  // blockDim.y is a power of two.
  template <class Op>
  __device__ static float across_threads(float value) {
    if (blockDim.y == 1) return value;
    __shared__ float partials[kMaxThreads];
    const int own = threadIdx.y * blockDim.x + threadIdx.x;
    __syncthreads();
    partials[own] = value;
    for (int half = blockDim.y / 2; half > 0; half /= 2) {
      __syncthreads();
      if (threadIdx.y < half) {
        partials[own] = Op::combine(partials[own], partials[own + half * blockDim.x]);
      }
    }
    __syncthreads();
    return partials[threadIdx.x];
  }

  int64_t stride_;
  int64_t column_;
  int64_t start_;
  int begin_;
  int end_;
};

// A slice's statistics are its maximum and its sum of exp(x - maximum).
template <class In, class Out>
__global__ void __launch_bounds__(kMaxThreads)
    columns_forward_kernel(SoftmaxShape shape, ColumnPass pass, float2* statistics,
                           const In* __restrict__ input, Out* __restrict__ output) {
  const Column column(shape);
  const auto x = [&](int64_t at) { return static_cast<float>(input[at]); };
  // The floor keeps a slice that is all -inf from making the whole column NaN.
  const float maximum =
      pass == ColumnPass::kSliceResults
          ? column.reduce_slices<Max>([&](int64_t at) { return statistics[at].x; })
          : fmaxf(column.reduce<Max>(x), -FLT_MAX);
  const auto exponential = [&](int64_t at) { return exp_for<Out>(x(at) - maximum, shape.scale); };
  const auto slice_total = [&](int64_t at) {
    return statistics[at].y * exp_for<Out>(statistics[at].x - maximum, shape.scale);
  };
  const float total = pass == ColumnPass::kSliceResults ? column.reduce_slices<Sum>(slice_total)
                                                        : column.reduce<Sum>(exponential);
  if (pass == ColumnPass::kSliceStatistics) {
    if (threadIdx.y == 0) statistics[column.statistics_index(blockIdx.y)] = {maximum, total};
    return;
  }
  const float inverse_total = 1.f / total;
  column.for_each(
      [&](int64_t at) { output[at] = static_cast<Out>(exponential(at) * inverse_total); });
}

// A slice's statistic is its sum of dy * y.
template <class In, class Out>
__global__ void __launch_bounds__(kMaxThreads)
    columns_backward_kernel(SoftmaxShape shape, ColumnPass pass, float* statistics,
                            const Out* __restrict__ grad_output, const Out* __restrict__ output,
                            In* __restrict__ grad_input) {
  const Column column(shape);
  const auto dy = [&](int64_t at) { return static_cast<float>(grad_output[at]); };
  const auto y = [&](int64_t at) { return static_cast<float>(output[at]); };
  const float dot = pass == ColumnPass::kSliceResults
                        ? column.reduce_slices<Sum>([&](int64_t at) { return statistics[at]; })
                        : column.reduce<Sum>([&](int64_t at) { return dy(at) * y(at); });
  if (pass == ColumnPass::kSliceStatistics) {
    if (threadIdx.y == 0) statistics[column.statistics_index(blockIdx.y)] = dot;
    return;
  }
  column.for_each(
      [&](int64_t at) { grad_input[at] = static_cast<In>(shape.scale * y(at) * (dy(at) - dot)); });
}

LaunchShape plan_columns(const SoftmaxShape& shape) {
  constexpr int64_t kValuesPerThread = 16;
  constexpr int kMinThreads = 256;
  constexpr int kBlocksPerMultiprocessor = 2;
  // With few columns side by side, a warp spans several rows, which are then contiguous too.
  const int adjacent = std::bit_ceil<unsigned>(std::min<int64_t>(shape.inner, kWarpSize));
  const int64_t wanted = ceil_div(shape.width, kValuesPerThread);
  const int per_column =
      std::min<uint64_t>(std::bit_ceil<uint64_t>(wanted), kMaxThreads / adjacent);
  const int columns = std::max(adjacent, kMinThreads / per_column);
  const unsigned blocks = grid_extent(ceil_div<int64_t>(shape.outer * shape.inner, columns));
  const int64_t room = kBlocksPerMultiprocessor * device_facts().multiprocessors / blocks;
  const int slices = std::max<int64_t>(1, std::min(room, wanted / per_column));
  return {dim3(blocks, slices), dim3(columns, per_column)};
}

template <class Statistics, class... Pointers>
void launch_columns(void (*kernel)(SoftmaxShape, ColumnPass, Statistics*, Pointers...),
                    const SoftmaxShape& shape, const AllocateFloats& allocate, Stream stream,
                    std::type_identity_t<Pointers>... pointers) {
  const LaunchShape plan = plan_columns(shape);
  if (plan.grid.y == 1) {
    return launch(kernel, plan, stream, shape, ColumnPass::kWholeColumns, nullptr, pointers...);
  }
  const int64_t count = int64_t{plan.grid.x} * plan.block.x * plan.grid.y;
  auto* statistics =
      reinterpret_cast<Statistics*>(allocate(count * (sizeof(Statistics) / sizeof(float))));
  launch(kernel, plan, stream, shape, ColumnPass::kSliceStatistics, statistics, pointers...);
  launch(kernel, plan, stream, shape, ColumnPass::kSliceResults, statistics, pointers...);
}

}  // namespace

void softmax_columns_forward_cuda(const SoftmaxShape& shape, ConstBuffer input, Buffer output,
                                  const AllocateFloats& allocate, Stream stream) {
  dispatch<Conversion::kWiden>(input.type, output.type, [&]<class In, class Out>() {
    launch_columns(columns_forward_kernel<In, Out>, shape, allocate, stream,
                   static_cast<const In*>(input.data), static_cast<Out*>(output.data));
  });
}

void softmax_columns_backward_cuda(const SoftmaxShape& shape, ConstBuffer grad_output,
                                   ConstBuffer output, Buffer grad_input,
                                   const AllocateFloats& allocate, Stream stream) {
  dispatch<Conversion::kWiden>(grad_input.type, output.type, [&]<class In, class Out>() {
    launch_columns(columns_backward_kernel<In, Out>, shape, allocate, stream,
                   static_cast<const Out*>(grad_output.data), static_cast<const Out*>(output.data),
                   static_cast<In*>(grad_input.data));
  });
}

}  // namespace hotops::nn
