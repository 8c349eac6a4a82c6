#pragma once

#include "ops/common/buffers.h"

namespace hotops::ops {

// The dense gradient of a table whose `rows`, [n], have the gradients `values`, [n, dim].
at::Tensor dense_table_gradient(const at::Tensor& rows, const at::Tensor& values,
                                c10::SymInt table_rows);

}  // namespace hotops::ops
