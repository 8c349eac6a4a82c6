// The ops of k-means on vectors: the flat index, normalising, and the clusters' sums.
#include <cfloat>
#include <variant>

#include "core/pq/flat_cpu.h"
#include "core/pq/vector_cells.h"
#include "ops/common/buffers.h"
#include "ops/common/without_autocast.h"
#include "ops/pq/arguments.h"
#include "ops/pq/flat_matmul.h"

namespace hotops::ops {
namespace {

using at::Tensor;

Tensor checked_matrix(const char* op, const char* name, const Tensor& matrix,
                      at::ScalarType type = at::kFloat) {
  TORCH_CHECK_TYPE(!matrix.is_complex(), op, ": expected real ", name, ", but got ",
                   matrix.scalar_type());
  TORCH_CHECK_VALUE(matrix.dim() == 2 && matrix.size(1) >= 1 && matrix.size(1) <= pq::kMaxFlatWidth,
                    op, ": expected ", name, " of shape [rows, columns] with 1 to ",
                    pq::kMaxFlatWidth, " columns, but got ", matrix.sizes());
  return matrix.detach().resolve_neg().to(type).contiguous();
}

// It copies its vectors, which may then be changed.
class FlatIndex : public torch::CustomClassHolder {
 public:
  // `method` is "auto", or "matmul" to take the GPU's path on the CPU too.
  FlatIndex(const Tensor& vectors, const std::string& method, int64_t scratch_bytes)
      : vectors_(checked_vectors(vectors)),
        origin_(amid(vectors_)),
        searcher_(searcher(method, scratch_bytes)) {}

  // int32 labels and float32 squared distances, both [rows, count].
  [[nodiscard]] std::tuple<Tensor, Tensor> nearest(const Tensor& any_rows, int64_t count) const {
    const WithoutAutocast without_autocast;
    const Tensor rows = checked_queries(any_rows);
    check_range(kOp, "count", count, 1, vectors_.size(0));
    if (const auto* matmul = std::get_if<FlatMatmul>(&searcher_))
      return matmul->nearest(rows, count);
    Tensor labels = empty_on(rows, {rows.size(0), count}, at::kInt);
    Tensor distances = empty_on(rows, labels.sizes(), at::kFloat);
    std::get<pq::FlatCpu>(searcher_).nearest(
        vectors_view(rows), static_cast<int>(count), labels.mutable_data_ptr<int32_t>(),
        distances.mutable_data_ptr<float>(), at::get_num_threads());
    return {labels, distances};
  }

  // The int64 row and vector, and the squared distance, of each pair up to `any_radius`.
  [[nodiscard]] std::tuple<Tensor, Tensor, Tensor> within(const Tensor& any_rows,
                                                          double any_radius) const {
    const WithoutAutocast without_autocast;
    const Tensor rows = checked_queries(any_rows);
    TORCH_CHECK_VALUE(any_radius >= 0, kOp, ": expected a radius of 0 or more, but got ",
                      any_radius);
    auto radius = static_cast<float>(std::min<double>(any_radius, FLT_MAX));
    if (radius > any_radius) radius = std::nextafter(radius, 0.F);
    if (const auto* matmul = std::get_if<FlatMatmul>(&searcher_))
      return matmul->within(rows, radius);
    const std::vector<pq::Neighbour> pairs =
        std::get<pq::FlatCpu>(searcher_).within(vectors_view(rows), radius, at::get_num_threads());
    const auto column = [&]<class T>(T /*kind*/, auto member) {
      Tensor out = empty_on(rows, {std::ssize(pairs)}, c10::CppTypeToScalarType<T>::value);
      std::ranges::transform(pairs, out.mutable_data_ptr<T>(), member);
      return out;
    };
    return {column(int64_t{}, &pq::Neighbour::row), column(int64_t{}, &pq::Neighbour::vector),
            column(float{}, &pq::Neighbour::distance)};
  }

 private:
  using Searcher = std::variant<pq::FlatCpu, FlatMatmul>;
  static constexpr const char* kOp = "_FlatIndex";

  static Tensor checked_vectors(const Tensor& given) {
    Tensor vectors = checked_matrix(kOp, "vectors", given);
    check_range(kOp, "the number of vectors", vectors.size(0), 1, int64_t{1} << 30);
    const auto [low, high] = vectors.aminmax();
    const auto largest = low.neg().maximum(high).item<double>();
    const double limit = pq::largest_flat_value(vectors.size(1));
    TORCH_CHECK_VALUE(largest <= limit, kOp, ": expected vectors of numbers up to ", limit,
                      " in magnitude, but got ", largest);
    return vectors.is_alias_of(given) ? vectors.clone() : vectors;
  }

  // A median, as one far outlier would pull a mean away from all the other vectors.
  static Tensor amid(const Tensor& vectors) {
    constexpr int64_t kSample = 31;
    const Tensor sample = vectors.slice(0, 0, {}, ceil_div(vectors.size(0), kSample));
    // torch's own median is refused on the GPU in deterministic mode.
    return std::get<0>(sample.sort(0))[sample.size(0) / 2].contiguous();
  }

  [[nodiscard]] Searcher searcher(const std::string& method, int64_t scratch_bytes) const {
    const WithoutAutocast without_autocast;
    TORCH_CHECK_VALUE(method == "auto" || method == "matmul", kOp,
                      ": expected method to be 'auto' or 'matmul', but got '", method, "'");
    if (method == "matmul" || !vectors_.is_cpu())
      return FlatMatmul(vectors_, origin_, scratch_bytes);
    return pq::FlatCpu(vectors_view(vectors_), origin_.const_data_ptr<float>(),
                       at::get_num_threads());
  }

  [[nodiscard]] Tensor checked_queries(const Tensor& given) const {
    check_same_device(kOp, "rows", given, vectors_);
    Tensor rows = checked_matrix(kOp, "rows", given);
    TORCH_CHECK_VALUE(rows.size(1) == vectors_.size(1), kOp, ": expected rows of ",
                      vectors_.size(1), " columns, but got ", rows.size(1));
    return rows;
  }

  Tensor vectors_;
  Tensor origin_;
  Searcher searcher_;
};

template <class T>
Tensor normalize_as(const Tensor& given) {
  const Tensor rows =
      checked_matrix("_pq_normalize", "rows", given, c10::CppTypeToScalarType<T>::value);
  Tensor unit_rows = empty_on(rows, rows.sizes(), at::kFloat);
  const pq::Normalize<T> step{rows.const_data_ptr<T>(), static_cast<int>(rows.size(1)),
                              unit_rows.mutable_data_ptr<float>()};
  for_each_row(rows, step, rows.size(0), rows.size(1));
  return unit_rows;
}

Tensor normalize_rows(const Tensor& rows) {
  const bool fits_float32 = rows.scalar_type() == at::kFloat || rows.element_size() <= 2;
  return fits_float32 ? normalize_as<float>(rows) : normalize_as<double>(rows);
}

void add_to_clusters(const Tensor& any_rows, const Tensor& any_labels, const Tensor& any_scales,
                     const Tensor& sums) {
  constexpr const char* kOp = "_pq_add_to_clusters";
  const Tensor rows = checked_matrix(kOp, "rows", any_rows);
  const int64_t clusters = sums.dim() == 2 ? sums.size(0) : 0;
  check_tensor(kOp, "labels", any_labels, {rows.size(0)}, at::kInt, rows);
  check_tensor(kOp, "scales", any_scales, {rows.size(1)}, at::kDouble, rows);
  check_tensor(kOp, "sums", sums, {clusters, rows.size(1)}, at::kLong, rows);
  TORCH_CHECK_VALUE(sums.is_contiguous(), kOp, ": expected sums to be contiguous");
  const Tensor labels = any_labels.contiguous(), scales = any_scales.contiguous();
  check_values(labels.ge(0).logical_and_(labels.lt(clusters)).unsqueeze(1),
               c10::str(kOp, ": expected labels from 0 to ", clusters - 1));
  const pq::AddToClusters step{vectors_view(rows), labels.const_data_ptr<int32_t>(),
                               scales.const_data_ptr<double>(), sums.mutable_data_ptr<int64_t>()};
  if (rows.is_cpu()) return pq::add_to_clusters_cpu(step, at::get_num_threads());
  on_gpu(rows, [&](auto stream) {
    pq::for_each_cell_cuda(step, step.rows.count, step.rows.width, 1, stream);
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_pq_op(library, "_pq_normalize(Tensor rows) -> Tensor", normalize_rows);
  define_pq_op(library,
               "_pq_add_to_clusters(Tensor rows, Tensor labels, Tensor scales, Tensor(a!) sums) "
               "-> ()",
               add_to_clusters);
  library.class_<FlatIndex>("_FlatIndex")
      .def(torch::init<Tensor, std::string, int64_t>())
      .def("nearest", &FlatIndex::nearest)
      .def("within", &FlatIndex::within);
}

}  // namespace hotops::ops
