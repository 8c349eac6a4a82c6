// Describes a matrix to TMA so that each load can stop at a row of its own choice. Rows from there
// on arrive as zeros, so a tile never sees the next group's values.
//
// TMA checks each coordinate against a fixed extent. So rows get three dims: the first has the
// extent kMaxExtent and counts up to it, the second moves that end to the row where the load must
// stop, and the third takes kMaxExtent rows off again, as the address wraps around at 2^64.
#pragma once

#include <cuda.h>

#include "core/gemm/gemm.h"

namespace hotops::gemm {

// For boxes of 64 columns and `box_rows` rows, which arrive as the panels that wgmma reads.
CUtensorMap tensor_map(StridedRows<const void> matrix, int columns, int box_rows);

// The rows that a load may read.
struct RowWindow {
  int first;
  int count;

  // The coordinates of a box. `row` is counted from `first`.
  __device__ int4 at(int row, int column) const {
    constexpr int kEnd = kMaxExtent;
    return {column, kEnd - count + row, first + count, kEnd};
  }
};

}  // namespace hotops::gemm
