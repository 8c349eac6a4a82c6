// One read and one write of each matrix. A block belongs to one copy, and a thread moves a few
// groups of eight columns.
#include "core/nn/copy_matrices.h"

#include "core/common/divisor.h"
#include "core/common/launch.cuh"
#include "core/common/pack.cuh"

namespace hotops::nn {
namespace {

constexpr int kCopyThreads = 256;
constexpr int kCopyGroup = 8;
constexpr int kGroupsInFlight = 2;
constexpr int kCopiesPerLaunch = 24;

struct PlannedCopy : MatrixCopy {
  Divisor groups_per_row;
  unsigned end_block;
  bool aligned;  // both matrices move in whole packs
};

struct CopyBatch {
  PlannedCopy copies[kCopiesPerLaunch];
};

template <class Source, class Target>
__device__ __forceinline__ void copy_groups(const PlannedCopy& copy, const Source* source,
                                            Target* target, int64_t block) {
  constexpr int N = kPackSize<Target>;
  int64_t rows[kGroupsInFlight];
  int64_t columns[kGroupsInFlight];
  Floats<kCopyGroup> values[kGroupsInFlight] = {};
#pragma unroll
  for (int i = 0; i < kGroupsInFlight; ++i) {
    const int64_t group = (block * kGroupsInFlight + i) * kCopyThreads + threadIdx.x;
    rows[i] = copy.groups_per_row.quotient(group);
    columns[i] =
        (group - rows[i] * ceil_div<int64_t>(copy.target.columns, kCopyGroup)) * kCopyGroup;
    const int64_t count = copy.source.columns - columns[i];
    if (rows[i] >= copy.source.rows || count <= 0) continue;
    const Source* start = source + rows[i] * copy.source.stride + columns[i];
    values[i] = copy.aligned ? load_any<kCopyGroup>(start) : generate<kCopyGroup>([&](int j) {
      return j < count ? static_cast<float>(start[j]) : 0.f;
    });
  }
#pragma unroll
  for (int i = 0; i < kGroupsInFlight; ++i) {
    if (rows[i] >= copy.target.rows) return;
    Target* start = target + rows[i] * copy.target.stride + columns[i];
#pragma unroll
    for (int j = 0; j < kCopyGroup; ++j) {
      if (!copy.aligned && columns[i] + j < copy.target.columns) {
        start[j] = static_cast<Target>(values[i][j] * copy.scale);
      } else if (copy.aligned && j % N == 0) {
        store(start + j, generate<N>([&](int k) { return values[i][j + k] * copy.scale; }));
      }
    }
  }
}

__global__ void __launch_bounds__(kCopyThreads)
    copy_matrices_kernel(const __grid_constant__ CopyBatch batch) {
  int index = 0;
  while (blockIdx.x >= batch.copies[index].end_block) ++index;
  const PlannedCopy& copy = batch.copies[index];
  const unsigned block = blockIdx.x - (index == 0 ? 0 : batch.copies[index - 1].end_block);
  with_typed_pointer<float>(copy.source.buffer, [&](const auto* source) {
    with_typed_pointer<float>(copy.target.buffer,
                              [&](auto* target) { copy_groups(copy, source, target, block); });
  });
}

template <class AnyBuffer>
bool has_whole_groups(const Matrix<AnyBuffer>& matrix) {
  return reinterpret_cast<uintptr_t>(matrix.buffer.data) % kBufferAlignment == 0 &&
         matrix.columns % kCopyGroup == 0 && (matrix.rows <= 1 || matrix.stride % kCopyGroup == 0);
}

}  // namespace

void copy_matrices_cuda(std::span<const MatrixCopy> copies, Stream stream) {
  CopyBatch batch{};
  int count = 0;
  int64_t blocks = 0;
  const auto flush = [&] {
    if (count > 0) launch(copy_matrices_kernel, {grid_extent(blocks), kCopyThreads}, stream, batch);
    blocks = count = 0;
  };
  for (const MatrixCopy& copy : copies) {
    const int64_t groups = ceil_div<int64_t>(copy.target.columns, kCopyGroup);
    if (groups == 0 || copy.target.rows == 0) continue;
    blocks += ceil_div<int64_t>(groups * copy.target.rows, kCopyThreads * kGroupsInFlight);
    batch.copies[count++] = {copy, Divisor(groups), grid_extent(blocks),
                             has_whole_groups(copy.target) && has_whole_groups(copy.source)};
    if (count == kCopiesPerLaunch) flush();
  }
  flush();
}

}  // namespace hotops::nn
