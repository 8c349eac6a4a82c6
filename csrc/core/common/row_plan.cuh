// Launch planning for kernels over the rows of a matrix: how many threads and blocks share a row,
// and whether it is staged in shared memory between passes.
#pragma once

#include <algorithm>

#include "core/common/launch.cuh"

namespace hotops {

// A row is cut into `slices`, one for each block. Within a slice, neighbouring threads take
// neighbouring packs.
struct RowLayout {
  int64_t rows;
  int width;
  int slices;
  int packs_per_thread;
  int cluster;  // the blocks that reduce together: `slices`, or 1
};

struct RowPlan {
  RowLayout layout;
  LaunchShape shape;
  bool staged;  // whether rows stay in shared memory between passes, or are read again
};

struct RowWork {
  int64_t rows;
  int64_t width;
  int pack_size;
  int slots_per_pack;   // one for each staged input
  bool ragged = false;  // rows may start or end inside a pack, whatever their width

  int packs() const { return std::max(1, static_cast<int>(width / pack_size)); }
};

// For a kernel that reduces over each row. Blocks that share a row wait for each other, so they
// are kept small enough for four or more to share a multiprocessor.
RowPlan plan_row_reduction(const RowWork& work, int packs_per_thread,
                           int cluster_block_threads = 384);

// For a kernel whose slices are independent. It is always staged.
RowPlan plan_row_map(const RowWork& work);

// For a kernel that makes one pass over whole rows, without staging.
RowPlan plan_streaming(const RowWork& work, int packs_per_thread = 4);

// Splits each row among `slices` thread groups, whose threads take about `packs_per_thread` packs.
RowPlan plan_slices(const RowWork& work, int slices, int packs_per_thread, int max_threads,
                    int block_threads);

}  // namespace hotops
