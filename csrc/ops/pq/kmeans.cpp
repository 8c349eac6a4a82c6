// The ops of PQk-means: assignment and the centre update.
#include <ATen/MemoryOverlap.h>
#include <torch/custom_class.h>

#include "core/pq/update.h"
#include "ops/common/buffers.h"
#include "ops/pq/arguments.h"
#include "ops/pq/index.h"

namespace hotops::ops {
namespace {

using at::Tensor;

std::tuple<Tensor, Tensor> assign(const Tensor& codes, const Tensor& codewords,
                                  const Tensor& centers) {
  return PqIndex(codewords, centers, "auto", std::numeric_limits<int64_t>::max()).search(codes);
}

// Calls body(counts) with the histogram's typed pointer.
template <class Body>
void with_counts(const char* op, const Tensor& histogram, const Body& body) {
  if (histogram.scalar_type() == at::kInt) return body(histogram.data_ptr<int32_t>());
  TORCH_CHECK_TYPE(histogram.scalar_type() == at::kLong, op,
                   ": expected histogram to be int32 or int64, but got ", histogram.scalar_type());
  body(histogram.data_ptr<int64_t>());
}

void check_histogram(const char* op, const Tensor& histogram) {
  TORCH_CHECK_VALUE(histogram.dim() == 3 && histogram.numel() > 0 && histogram.is_contiguous() &&
                        histogram.size(2) <= pq::kMaxCodewords,
                    op, ": expected a contiguous histogram of shape [centers, m, k], but got ",
                    histogram.sizes(), " with strides ", histogram.strides());
  check_range(op, "the histogram's m", histogram.size(1), 1, kMaxSubspaces);
}

void count_codes(const Tensor& any_codes, const Tensor& any_labels, int64_t first_center,
                 const Tensor& histogram) {
  constexpr const char* kOp = "_pq_count_codes";
  check_histogram(kOp, histogram);
  const auto k = static_cast<int>(histogram.size(2));
  const Tensor codes = checked_codes(kOp, "codes", any_codes, histogram.size(1), k, histogram);
  check_tensor(kOp, "labels", any_labels, {codes.size(0)}, at::kInt, codes);
  check_range(kOp, "first_center", first_center, 0, INT32_MAX);
  at::assert_no_overlap(histogram, codes);
  const Tensor labels = any_labels.contiguous();
  with_counts(kOp, histogram, [&]<class Count>(Count* counts) {
    const pq::CountCodes<Count> step{codes_view(codes),
                                     labels.const_data_ptr<int32_t>(),
                                     first_center,
                                     histogram.size(0),
                                     k,
                                     counts};
    for_each_cell(codes, step, codes.size(0), codes.size(1));
  });
}

Tensor update_centers(const Tensor& histogram, const Tensor& any_tables,
                      const Tensor& old_centers) {
  constexpr const char* kOp = "_pq_update_centers";
  check_histogram(kOp, histogram);
  const auto m = static_cast<int>(histogram.size(1));
  const auto k = static_cast<int>(histogram.size(2));
  check_tensor(kOp, "tables", any_tables, {m, k, k}, at::kFloat, histogram);
  check_tensor(kOp, "centers", old_centers, {histogram.size(0), m}, at::kByte, histogram);
  const Tensor tables = any_tables.contiguous();
  Tensor centers = old_centers.clone(at::MemoryFormat::Contiguous);
  with_counts(kOp, histogram, [&]<class Count>(const Count* counts) {
    const pq::CenterUpdate<Count> update{centers.size(0),
                                         m,
                                         k,
                                         counts,
                                         tables.const_data_ptr<float>(),
                                         centers.mutable_data_ptr<uint8_t>()};
    if (centers.is_cpu()) return pq::update_centers_cpu(update, at::get_num_threads());
    on_gpu(centers, [&](auto stream) { pq::update_centers_cuda(update, stream); });
  });
  return centers;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_pq_op(library,
               "pq_assign(Tensor codes, Tensor codewords, Tensor centers) -> (Tensor, Tensor)",
               assign);
  define_pq_op(library, "_pq_tables(Tensor codewords) -> Tensor", pq_tables);
  define_pq_op(library,
               "_pq_count_codes(Tensor codes, Tensor labels, int first_center, "
               "Tensor(a!) histogram) -> ()",
               count_codes);
  define_pq_op(library,
               "_pq_update_centers(Tensor histogram, Tensor tables, Tensor centers) -> Tensor",
               update_centers);
  library.class_<PqIndex>("_PqIndex")
      .def(torch::init<Tensor, Tensor, std::string, int64_t>())
      .def("search", &PqIndex::search)
      .def("last_method", &PqIndex::last_method);
}

}  // namespace hotops::ops
