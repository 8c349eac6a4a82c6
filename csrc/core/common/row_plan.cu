#include "core/common/row_plan.cuh"

#include <algorithm>
#include <bit>

#include "core/common/row_reduce.cuh"

namespace hotops {
namespace {

// Several slices of this size share a multiprocessor, so some load while others compute.
constexpr int kSliceBytes = 44 * 1024;
constexpr int kBlockThreads = 128;

int wanted_slices(const RowWork& work) {
  const int64_t row_bytes = int64_t{work.packs()} * (work.slots_per_pack * kSlotBytes);
  return static_cast<int>(ceil_div<int64_t>(row_bytes, kSliceBytes));
}

}  // namespace

RowPlan plan_slices(const RowWork& work, int slices, int packs_per_thread, int max_threads,
                    int block_threads) {
  const int slice_packs = ceil_div(work.packs(), slices);
  const bool ragged = work.ragged || work.width % work.pack_size != 0;
  // Fewer than eight threads would each move only a part of a cache line.
  const int coalescing = std::clamp<int>(std::bit_floor<unsigned>(slice_packs / 2), 1, 8);
  // The values before and after a ragged row's aligned packs need one thread each.
  const int edges = static_cast<int>(std::clamp<int64_t>(work.width, 1, 2 * work.pack_size));
  const int min_threads = ragged ? edges : coalescing;
  const int needed = std::clamp(ceil_div(slice_packs, packs_per_thread), min_threads, max_threads);
  const int threads = needed < kWarpSize && slices == 1
                          ? static_cast<int>(std::bit_ceil<unsigned>(needed))
                          : ceil_div(needed, kWarpSize) * kWarpSize;
  const int groups = slices == 1 ? std::max(1, block_threads / threads) : 1;

  RowPlan plan{};
  plan.layout = {work.rows, static_cast<int>(work.width), slices, ceil_div(slice_packs, threads),
                 1};
  plan.shape.block = dim3(threads, groups);
  plan.shape.grid = grid_extent(ceil_div<int64_t>(work.rows, groups) * slices);
  plan.shape.shared_bytes = size_t{1} * threads * groups * plan.layout.packs_per_thread *
                            (work.slots_per_pack * kSlotBytes);
  plan.staged = true;
  return plan;
}

RowPlan plan_row_reduction(const RowWork& work, int packs_per_thread, int cluster_block_threads) {
  const DeviceFacts device = device_facts();
  const int slices = std::min(wanted_slices(work), device.cluster);
  const int max_threads = slices == 1 ? kMaxGroupBlock
                                      : std::min(cluster_block_threads,
                                                 kMaxGroupThreads / slices / kWarpSize * kWarpSize);
  // If max_threads can't cover the row with the wanted packs each, every thread takes more.
  const int packs = std::max(packs_per_thread, ceil_div(work.packs(), slices * max_threads));
  RowPlan plan = plan_slices(work, slices, packs, max_threads, kBlockThreads);
  plan.shape.cluster = plan.layout.cluster = slices;
  // A block that has a multiprocessor to itself leaves the memory idle while it computes. In a
  // cluster, that still beats reading a row again.
  const size_t room =
      slices > 1 ? device.shared_bytes_per_block : device.shared_bytes_per_multiprocessor / 2;
  if (plan.shape.shared_bytes <= room) return plan;
  plan.staged = false;
  plan.shape.shared_bytes = 0;
  return plan;
}

RowPlan plan_streaming(const RowWork& work, int packs_per_thread) {
  constexpr int kThreads = 256;
  RowPlan plan = plan_slices(work, 1, packs_per_thread, kThreads, kThreads);
  plan.staged = false;
  plan.shape.shared_bytes = 0;
  return plan;
}

RowPlan plan_row_map(const RowWork& work) {
  constexpr int kPacksPerThread = 4;
  const int slices = ceil_div(work.packs(), 2 * kBlockThreads * kPacksPerThread);
  return plan_slices(work, slices, kPacksPerThread, kMaxGroupBlock, kBlockThreads);
}

}  // namespace hotops
