#include "core/common/vector_sum.h"

#include "core/common/row_reduce.cuh"

namespace hotops {
namespace {

constexpr int kValuesPerThread = 32;
constexpr int64_t kValuesPerBlock = kValuesPerThread * kMaxGroupBlock;

__global__ void __launch_bounds__(kMaxGroupBlock)
    block_sums_kernel(const float* values, int64_t count, float* sums) {
  const int64_t first = blockIdx.x * kValuesPerBlock + threadIdx.x;
  const float own = sum_of(generate<kValuesPerThread>([&](int i) {
    const int64_t index = first + i * kMaxGroupBlock;
    return index < count ? values[index] : 0.f;
  }));
  const float sum = RowReducer(1).reduce<Sum>(own);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

}  // namespace

void vector_sum_cuda(const float* values, int64_t count, float* sum, const AllocateFloats& allocate,
                     Stream stream) {
  const int64_t blocks = ceil_div(count, kValuesPerBlock);
  float* sums = blocks == 1 ? sum : allocate(blocks);
  launch(block_sums_kernel, {grid_extent(blocks), kMaxGroupBlock}, stream, values, count, sums);
  if (blocks > 1) vector_sum_cuda(sums, blocks, sum, allocate, stream);
}

}  // namespace hotops
