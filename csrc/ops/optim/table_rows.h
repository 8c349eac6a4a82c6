#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace hotops::ops {

// `rows` is contiguous int64 on the CPU. On the GPU, each kernel asserts the same.
inline void check_table_rows(const char* op, const at::Tensor& rows, int64_t table_rows,
                             int64_t lowest = 0) {
  for (const int64_t row : std::span(rows.const_data_ptr<int64_t>(), rows.numel())) {
    TORCH_CHECK_INDEX(row >= lowest && row < table_rows, op, ": expected rows from 0 to ",
                      table_rows - 1, ", the table's last, but got ", row);
  }
}

}  // namespace hotops::ops
