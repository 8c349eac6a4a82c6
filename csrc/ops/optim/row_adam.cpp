#include "core/optim/row_adam.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/Parallel.h>

#include "core/common/parallel_for.h"
#include "core/optim/merge.h"
#include "ops/common/device.h"
#include "ops/common/routing.h"
#include "ops/optim/table_rows.h"

namespace hotops::ops {
namespace {

using at::Tensor;

constexpr const char* kRowAdamOp = "sparse_row_adam";

const float* checked_scalar(const char* name, const OptionalTensor& scalar, const Tensor& table) {
  if (!scalar) return nullptr;
  TORCH_CHECK(scalar->numel() == 1, kRowAdamOp, ": expected ", name,
              " to be one value, but got shape ", scalar->sizes());
  check_tensor(kRowAdamOp, name, *scalar, scalar->sizes(), at::kFloat, table);
  return floats_of(*scalar);
}

void check_writable(const char* name, const Tensor& tensor, const Tensor& rows) {
  TORCH_CHECK(tensor.is_contiguous(), kRowAdamOp, ": expected a contiguous ", name,
              ", but got strides ", tensor.strides());
  at::assert_no_overlap(tensor, rows);
}

void update_on_cpu(const optim::RowAdam& adam, at::ScalarType type) {
  if (adam.is_skipped()) return;
  constexpr int64_t kValuesPerTask = 1 << 14;
  const optim::AdamStep step(adam);
  const auto update = type == at::kFloat  ? optim::row_adam_cpu<float>
                      : type == at::kHalf ? optim::row_adam_cpu<at::Half>
                                          : optim::row_adam_cpu<at::BFloat16>;
  parallel_for(adam.count, kValuesPerTask / adam.width, at::get_num_threads(),
               [&](int64_t begin, int64_t end) {
                 for (int64_t entry = begin; entry < end; ++entry) {
                   if (adam.rows[entry] != optim::kMergedAway) update(adam, step, entry);
                 }
               });
}

void row_adam_kernel(const Tensor& table, const Tensor& exp_avg, const Tensor& exp_avg_sq,
                     const Tensor& any_rows, const Tensor& any_sums, const Tensor& step, double lr,
                     const OptionalTensor& lr_scale, double beta1, double beta2, double eps,
                     int64_t seed, const OptionalTensor& grad_scale,
                     const OptionalTensor& found_inf) {
  TORCH_CHECK(table.dim() == 2 && table.size(1) <= kMaxRowWidth, kRowAdamOp,
              ": expected a table of shape [rows, dim], but got ", table.sizes());
  check_kernel_dtype(kRowAdamOp, "table", table.scalar_type());
  const bool rowwise = exp_avg_sq.dim() == 1;
  check_tensor(kRowAdamOp, "exp_avg", exp_avg, table.sizes(), at::kFloat, table);
  check_tensor(kRowAdamOp, "exp_avg_sq", exp_avg_sq, table.sizes().slice(0, rowwise ? 1 : 2),
               at::kFloat, table);
  check_tensor(kRowAdamOp, "rows", any_rows, {any_rows.numel()}, at::kLong, table);
  check_tensor(kRowAdamOp, "sums", any_sums, {any_rows.numel(), table.size(1)}, at::kFloat, table);
  const Tensor rows = any_rows.contiguous();
  check_writable("table", table, rows);
  check_writable("exp_avg", exp_avg, rows);
  check_writable("exp_avg_sq", exp_avg_sq, rows);
  const Tensor sums = packed(any_sums);
  const optim::RowAdam adam{.count = rows.numel(),
                            .width = static_cast<int>(table.size(1)),
                            .rows = rows.const_data_ptr<int64_t>(),
                            .gradients = floats_of(sums),
                            .table_rows = table.size(0),
                            .table = writing(table),
                            .first_moments = exp_avg.mutable_data_ptr<float>(),
                            .second_moments = exp_avg_sq.mutable_data_ptr<float>(),
                            .rowwise = rowwise,
                            .learning_rate = static_cast<float>(lr),
                            .first_decay = static_cast<float>(1 - beta1),
                            .second_decay = static_cast<float>(1 - beta2),
                            .epsilon = static_cast<float>(eps),
                            .seed = static_cast<uint64_t>(seed),
                            .step = checked_scalar("step", step, table),
                            .rate_scale = checked_scalar("lr_scale", lr_scale, table),
                            .gradient_scale = checked_scalar("grad_scale", grad_scale, table),
                            .found_infinity = checked_scalar("found_inf", found_inf, table)};
  if (sums.numel() == 0) return;
  if (!table.is_cuda()) {
    check_table_rows(kRowAdamOp, rows, table.size(0), optim::kMergedAway);
    return update_on_cpu(adam, table.scalar_type());
  }
  on_gpu(table, [&](auto stream) { optim::row_adam_cuda(adam, stream); });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_helper<row_adam_kernel>(
      library, "_sparse_row_adam",
      "(Tensor(a!) table, Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, Tensor rows, Tensor sums, "
      "Tensor step, float lr, Tensor? lr_scale, float beta1, float beta2, float eps, int seed, "
      "Tensor? grad_scale, Tensor? found_inf) -> ()");
}

}  // namespace hotops::ops
