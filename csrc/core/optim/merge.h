// Sums the entries of a sparse gradient that belong to the same row, in a fixed order.
#pragma once

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops::optim {

// Replaces the row index of an entry that has been added to an earlier one.
inline constexpr int64_t kMergedAway = -1;

struct Merge {
  int64_t count;
  int width;
  int64_t table_rows;         // a row past them trips an assertion
  const int64_t* entry_rows;  // [count]
  ConstBuffer values;         // [count, width]
  int64_t* rows;              // [count]
  float* sums;                // [count, width]; zeros for entries that are merged away
};

void merge_cuda(const Merge& merge, const AllocateFloats& allocate, Stream stream);

// Copies merged sums to their rows of a table.
void scatter_rows_cuda(int64_t count, int width, const int64_t* rows, const float* sums,
                       Buffer table, Stream stream);

}  // namespace hotops::optim
