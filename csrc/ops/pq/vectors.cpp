// The ops of k-means on vectors, other than the search.
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/constant_pad_nd.h>

#include "core/pq/vector_steps.h"
#include "ops/common/buffers.h"
#include "ops/pq/arguments.h"

namespace hotops::ops {
namespace {

using at::Tensor;

template <class T>
Tensor normalize_as(const Tensor& given) {
  const Tensor rows =
      checked_matrix("_pq_normalize", "rows", given, c10::CppTypeToScalarType<T>::value);
  Tensor unit_rows = empty_on(rows, rows.sizes(), at::kFloat);
  const pq::Normalize<T> step{rows.const_data_ptr<T>(), rows.size(0),
                              static_cast<int>(rows.size(1)), unit_rows.mutable_data_ptr<float>()};
  if (rows.is_cpu()) {
    pq::normalize_cpu(step, at::get_num_threads());
  } else {
    on_gpu(rows, [&](auto stream) { pq::normalize_cuda(step, stream); });
  }
  return unit_rows;
}

Tensor normalize_rows(const Tensor& rows) {
  const bool fits_float32 = rows.scalar_type() == at::kFloat || rows.element_size() <= 2;
  return fits_float32 ? normalize_as<float>(rows) : normalize_as<double>(rows);
}

Tensor all_distances(const Tensor& any_rows, const Tensor& any_vectors) {
  constexpr const char* kOp = "_pq_all_distances";
  using Panel = pq::AllDistances::Panel;
  constexpr int64_t kPanel = pq::AllDistances::kPanel;
  const Tensor rows = checked_matrix(kOp, "rows", any_rows);
  const Tensor vectors = checked_matrix(kOp, "vectors", any_vectors);
  const int64_t count = vectors.size(0), panels = ceil_div(count, kPanel);
  check_range(kOp, "the number of vectors", count, 1, pq::kMaxCenters);
  check_tensor(kOp, "vectors", vectors, {count, rows.size(1)}, at::kFloat, rows);
  const Tensor columns = at::constant_pad_nd(vectors, {0, 0, 0, panels * kPanel - count})
                             .reshape({panels, kPanel, rows.size(1)})
                             .transpose(1, 2)
                             .contiguous();
  const Tensor distances = empty_on(rows, {rows.size(0), panels * kPanel}, at::kFloat);
  const pq::AllDistances step{
      vectors_view(rows), static_cast<const Panel*>(columns.const_data_ptr()),
      static_cast<int>(panels), static_cast<Panel*>(distances.mutable_data_ptr())};
  for_each_cell(rows, step, rows.size(0), panels);
  return distances.narrow(1, 0, count).contiguous();
}

// On the GPU, the kernels check the values.
Tensor checked_labels(const char* op, const char* name, const Tensor& labels, int64_t clusters,
                      const Tensor& rows) {
  check_tensor(op, name, labels, {rows.size(0)}, at::kInt, rows);
  if (labels.is_cpu()) {
    check_values(labels.ge(0).logical_and_(labels.lt(clusters)).unsqueeze(1),
                 c10::str(op, ": expected ", name, " from 0 to ", clusters - 1));
  }
  return labels.contiguous();
}

// A sum that overlapped the labels could turn one that was checked into a bad one.
int64_t* checked_sums(const char* op, const char* name, const Tensor& sums, at::IntArrayRef shape,
                      const Tensor& labels) {
  check_tensor(op, name, sums, shape, at::kLong, labels);
  TORCH_CHECK_VALUE(sums.is_contiguous(), op, ": expected ", name, " to be contiguous");
  at::assert_no_overlap(sums, labels);
  return sums.mutable_data_ptr<int64_t>();
}

void add_to_clusters(const Tensor& any_rows, const Tensor& any_labels,
                     const OptionalTensor& any_old_labels, const Tensor& any_scales,
                     const Tensor& sums) {
  constexpr const char* kOp = "_pq_add_to_clusters";
  const Tensor rows = checked_matrix(kOp, "rows", any_rows);
  check_range(kOp, "the number of rows", rows.size(0), 0, pq::AddToClusters::kMostRows);
  const int64_t clusters = sums.dim() == 2 ? sums.size(0) : 0;
  const Tensor labels = checked_labels(kOp, "labels", any_labels, clusters, rows);
  Tensor old_labels;
  if (any_old_labels) {
    old_labels = checked_labels(kOp, "old_labels", *any_old_labels, clusters, rows);
    at::assert_no_overlap(sums, old_labels);
  }
  check_tensor(kOp, "scales", any_scales, {rows.size(1)}, at::kDouble, rows);
  const Tensor scales = any_scales.contiguous();
  const pq::AddToClusters step{vectors_view(rows),
                               labels.const_data_ptr<int32_t>(),
                               any_old_labels ? old_labels.const_data_ptr<int32_t>() : nullptr,
                               scales.const_data_ptr<double>(),
                               checked_sums(kOp, "sums", sums, {clusters, rows.size(1)}, labels),
                               clusters};
  if (rows.is_cpu()) return pq::add_to_clusters_cpu(step, at::get_num_threads());
  const Tensor scratch = empty_on(rows, {step.scratch_size()}, at::kInt);
  on_gpu(rows, [&](auto stream) {
    pq::add_to_clusters_cuda(step, scratch.mutable_data_ptr<int32_t>(), stream);
  });
}

void tally_rows(const Tensor& any_labels, const Tensor& any_distances, const Tensor& counts,
                const Tensor& significands) {
  constexpr const char* kOp = "_pq_tally";
  check_tensor(kOp, "distances", any_distances, {any_labels.numel()}, at::kFloat, any_labels);
  const Tensor distances = any_distances.contiguous();
  const int64_t clusters = counts.dim() == 2 ? counts.size(0) : 0;
  const Tensor labels = checked_labels(kOp, "labels", any_labels, clusters, distances);
  const pq::Tally step{
      labels.const_data_ptr<int32_t>(),
      distances.const_data_ptr<float>(),
      labels.numel(),
      checked_sums(kOp, "counts", counts, {clusters, 2}, labels),
      clusters,
      checked_sums(kOp, "significands", significands, {pq::Tally::kExponents}, labels)};
  if (labels.is_cpu()) return pq::tally_cpu(step);
  on_gpu(labels, [&](auto stream) { pq::tally_cuda(step, stream); });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_pq_op(library, "_pq_normalize(Tensor rows) -> Tensor", normalize_rows);
  define_pq_op(library, "_pq_all_distances(Tensor rows, Tensor vectors) -> Tensor", all_distances);
  define_pq_op(library,
               "_pq_add_to_clusters(Tensor rows, Tensor labels, Tensor? old_labels, Tensor scales, "
               "Tensor(a!) sums) -> ()",
               add_to_clusters);
  define_pq_op(library,
               "_pq_tally(Tensor labels, Tensor distances, Tensor(a!) counts, "
               "Tensor(b!) significands) -> ()",
               tally_rows);
}

}  // namespace hotops::ops
