#include "ops/optim/merge.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include "core/optim/merge.h"
#include "ops/common/device.h"
#include "ops/common/routing.h"
#include "ops/optim/table_rows.h"

namespace hotops::ops {
namespace {

using at::Tensor;

constexpr const char* kMergeOp = "merge_rows";
// With a plain bool, sort() would take `stable` for its `dim` argument.
constexpr std::optional<bool> kStable = true;

void check_entries(const Tensor& rows, const Tensor& values, int64_t table_rows) {
  TORCH_CHECK(values.dim() == 2 && values.size(1) <= kMaxRowWidth, kMergeOp,
              ": expected values of shape [entries, dim], but got ", values.sizes());
  check_kernel_dtype(kMergeOp, "values", values.scalar_type());
  check_tensor(kMergeOp, "rows", rows, {values.size(0)}, at::kLong, values);
  TORCH_CHECK_VALUE(table_rows >= 0, kMergeOp, ": expected table_rows of 0 or more, but got ",
                    table_rows);
  if (rows.is_cpu()) check_table_rows(kMergeOp, rows.contiguous(), table_rows);
}

std::tuple<Tensor, Tensor> merge_kernel(const Tensor& any_rows, const Tensor& any_values,
                                        int64_t table_rows) {
  check_entries(any_rows, any_values, table_rows);
  const Tensor values = packed(any_values);
  const Tensor rows = any_rows.contiguous();
  const Tensor sums = empty_on(values, values.sizes(), at::kFloat);
  if (!values.is_cuda() || values.numel() == 0) {
    const auto [sorted_rows, order] = rows.sort(kStable, 0);
    const Tensor follows = sorted_rows.eq(sorted_rows.roll(1));
    follows.slice(0, 0, 1).zero_();
    const Tensor places = at::arange(rows.numel(), rows.options()).masked_fill_(follows, 0);
    sums.zero_().index_add_(0, std::get<0>(places.cummax(0)),
                            values.index_select(0, order).to(at::kFloat));
    return {sorted_rows.masked_fill(follows, optim::kMergedAway), sums};
  }

  const Tensor merged_rows = empty_on(rows, rows.sizes(), at::kLong);
  const optim::Merge merge{values.size(0),
                           static_cast<int>(values.size(1)),
                           table_rows,
                           rows.const_data_ptr<int64_t>(),
                           reading(values),
                           merged_rows.mutable_data_ptr<int64_t>(),
                           sums.mutable_data_ptr<float>()};
  Workspace workspace(values);
  on_gpu(values, [&](auto stream) { optim::merge_cuda(merge, workspace.allocator(), stream); });
  return {merged_rows, sums};
}

Tensor dense_kernel(const Tensor& any_rows, const Tensor& values, c10::SymInt table_rows) {
  const std::tuple merged = merge_kernel(any_rows, values, table_rows.expect_int());
  const Tensor& rows = std::get<0>(merged);
  const Tensor& sums = std::get<1>(merged);
  Tensor table = at::zeros_symint({std::move(table_rows), values.size(1)}, values.options());
  if (!values.is_cuda() || values.numel() == 0) {
    const Tensor kept = rows.ne(optim::kMergedAway).nonzero().squeeze(1);
    return table.index_copy_(0, rows.index_select(0, kept),
                             sums.index_select(0, kept).to(values.scalar_type()));
  }
  on_gpu(values, [&](auto stream) {
    optim::scatter_rows_cuda(sums.size(0), static_cast<int>(sums.size(1)),
                             rows.const_data_ptr<int64_t>(), floats_of(sums), writing(table),
                             stream);
  });
  return table;
}

}  // namespace

Tensor dense_table_gradient(const Tensor& rows, const Tensor& values, c10::SymInt table_rows) {
  return call_helper<dense_kernel>("hotops::_dense_table_gradient", rows, values,
                                   std::move(table_rows));
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_helper<merge_kernel>(library, "_merge_rows",
                              "(Tensor rows, Tensor values, int table_rows) -> (Tensor, Tensor)");
  define_helper<dense_kernel>(library, "_dense_table_gradient",
                              "(Tensor rows, Tensor values, SymInt table_rows) -> Tensor");
}

}  // namespace hotops::ops
