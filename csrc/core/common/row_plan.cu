#include "core/common/row_plan.cuh"

#include <algorithm>
#include <bit>

#include "core/common/team_reduce.cuh"

namespace hotops {
namespace {

// Several slices of this size share a multiprocessor, so some load while others compute.
constexpr int kSliceBytes = 52 * 1024;
constexpr int kBlockThreads = 128;

int wanted_slices(const RowWork& work) {
  const int64_t row_bytes = int64_t{work.packs()} * (work.slots_per_pack * kSlotBytes);
  return static_cast<int>(ceil_div<int64_t>(row_bytes, kSliceBytes));
}

}  // namespace

RowPlan plan_slices(const RowWork& work, int slices, int packs_per_thread, int max_threads,
                    int block_threads) {
  const int slice_packs = ceil_div(work.packs(), slices);
  // Each value at a ragged row's ends takes a thread.
  const int min_threads = work.ragged || work.width % work.pack_size != 0 ? 2 * work.pack_size : 1;
  const int needed = std::clamp(ceil_div(slice_packs, packs_per_thread), min_threads, max_threads);
  const int threads = needed < kWarpSize && slices == 1
                          ? static_cast<int>(std::bit_ceil<unsigned>(needed))
                          : ceil_div(needed, kWarpSize) * kWarpSize;
  const int teams = slices == 1 ? std::max(1, block_threads / threads) : 1;

  RowPlan plan{};
  plan.layout = {work.rows, static_cast<int>(work.width), slices, ceil_div(slice_packs, threads),
                 1};
  plan.shape.block = dim3(threads, teams);
  plan.shape.grid = grid_extent(ceil_div<int64_t>(work.rows, teams) * slices);
  plan.shape.shared_bytes = size_t{1} * threads * teams * plan.layout.packs_per_thread *
                            (work.slots_per_pack * kSlotBytes);
  plan.staged = true;
  return plan;
}

RowPlan plan_row_reduction(const RowWork& work, int packs_per_thread) {
  const DeviceFacts device = device_facts();
  const auto plan_for = [&](int cluster) {
    const int slices = std::min<int>(std::bit_ceil<unsigned>(wanted_slices(work)), cluster);
    const int max_threads = std::min(kMaxTeamBlock, kMaxTeam / slices);
    RowPlan plan = plan_slices(work, slices, packs_per_thread, max_threads, kBlockThreads);
    plan.shape.cluster = plan.layout.cluster = slices;
    return plan;
  };
  const auto fits = [](const RowPlan& plan, int bytes) {
    return plan.shape.shared_bytes <= static_cast<size_t>(bytes);
  };
  RowPlan plan = plan_for(std::min(device.cluster, kPortableCluster));
  // A block that has a multiprocessor to itself leaves the memory idle while it computes.
  if (fits(plan, device.shared_bytes_per_multiprocessor / 2)) return plan;
  if (device.cluster > 1) {
    // That still beats reading a row again. It costs least with two inputs, which take long to
    // load.
    const RowPlan wide = plan_for(device.cluster);
    if (work.slots_per_pack > 1 && fits(plan, device.shared_bytes_per_block)) return plan;
    if (fits(wide, device.shared_bytes_per_block)) return wide;
  }
  plan.staged = false;
  plan.shape.shared_bytes = 0;
  return plan;
}

RowPlan plan_streaming(const RowWork& work) {
  constexpr int kPacksPerThread = 4;
  constexpr int kThreads = 256;
  RowPlan plan = plan_slices(work, 1, kPacksPerThread, kThreads, kThreads);
  plan.staged = false;
  plan.shape.shared_bytes = 0;
  return plan;
}

RowPlan plan_row_map(const RowWork& work) {
  constexpr int kPacksPerThread = 4;
  const int slices = ceil_div(work.packs(), 2 * kBlockThreads * kPacksPerThread);
  return plan_slices(work, slices, kPacksPerThread, kMaxTeamBlock, kBlockThreads);
}

}  // namespace hotops
