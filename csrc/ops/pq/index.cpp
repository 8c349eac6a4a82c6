#include "ops/pq/index.h"

#include <ATen/ops/from_blob.h>

#include "core/common/huge_pages.h"
#include "ops/common/buffers.h"
#include "ops/pq/arguments.h"

namespace hotops::ops {
namespace {

using at::Tensor;

constexpr const char* kIndexOp = "pq_assign";
constexpr int64_t kSampledQueries = 1024;
// Larger batches of the dense search gain nothing.
constexpr int64_t kMaxScratchBytes = int64_t{256} << 20;

template <class Word>
Tensor copied_to(const Tensor& neighbour, std::vector<Word>& words) {
  static_assert(sizeof(Word) == sizeof(int32_t));
  return at::from_blob(words.data(), {std::ssize(words)}, at::kInt)
      .to(neighbour.device(), at::kInt, /*non_blocking=*/false, /*copy=*/true);
}

// How many visits to nodes and leaves take as long as one query's dense search. The constants
// were measured on an H100 and on a core with AVX2.
int break_even_visits(const pq::Shape& shape, int64_t centers, bool on_cpu) {
  const int64_t m = shape.m;
  if (on_cpu) return static_cast<int>((centers * (m + 2) / 12 + m * shape.k) / (32 * (m + 2)));
  return static_cast<int>((50 + centers * (shape.columns() + 8) / 2700) / (m + 2));
}

int64_t decoded_bytes(const pq::Shape& shape) {
  return ceil_div(shape.columns(), pq::kStepWidth) * pq::kStepWidth * sizeof(uint16_t) +
         2 * sizeof(float);
}

pq::HalfVectors half_vectors(const Tensor& values, const Tensor& norms) {
  return {static_cast<uint16_t*>(values.mutable_data_ptr()), norms.mutable_data_ptr<float>()};
}

}  // namespace

Tensor pq_tables(const Tensor& any_codewords) {
  const Tensor codewords = checked_codewords("_pq_tables", any_codewords);
  const pq::Codewords view = codewords_view(codewords);
  Tensor tables = empty_on(codewords, {view.m, view.k, view.k}, at::kFloat);
  for_each_cell(tables, pq::FillTables{view, tables.mutable_data_ptr<float>()}, view.m * view.k,
                view.k);
  return tables;
}

PqIndex::PqIndex(const Tensor& codewords, const Tensor& centers, std::string method,
                 int64_t max_bytes)
    : host_codewords_(checked_codewords(kIndexOp, codewords).cpu().clone()),
      shape_(codewords_view(host_codewords_)),
      method_(std::move(method)),
      max_bytes_(max_bytes) {
  TORCH_CHECK_VALUE(method_ == "auto" || method_ == "tree" || method_ == "dense", kIndexOp,
                    ": expected method to be 'auto', 'tree' or 'dense', but got '", method_, "'");
  TORCH_CHECK_VALUE(host_codewords_.isfinite().all().item<bool>(), kIndexOp,
                    ": expected finite codewords, but they hold NaN or infinity");
  check_same_device(kIndexOp, "centers", centers, codewords);
  host_centers_ =
      checked_codes(kIndexOp, "centers", centers.cpu(), shape_.m, shape_.k, host_codewords_)
          .clone();
  TORCH_CHECK_VALUE(centers.size(0) >= 1 && centers.size(0) <= pq::kMaxCenters, kIndexOp,
                    ": expected 1 to ", pq::kMaxCenters, " centers, but got ", centers.size(0));
  tables_ = pq_tables(codewords);

  if (tree_bytes() > max_bytes_) {
    TORCH_CHECK_VALUE(method_ != "tree", "the tree of ", centers.size(0), " centres needs ",
                      tree_bytes(), " bytes, but the memory budget leaves it ", max_bytes_);
    method_ = "dense";
  }
}

std::tuple<Tensor, Tensor> PqIndex::search(const Tensor& any_codes) {
  const std::lock_guard lock(mutex_);
  const Tensor codes = checked_codes(kIndexOp, "codes", any_codes, shape_.m, shape_.k, tables_);
  Tensor labels = empty_on(codes, {codes.size(0)}, at::kInt);
  Tensor distances = empty_on(codes, {codes.size(0)}, at::kFloat);
  if (codes.size(0) == 0) return {labels, distances};

  last_method_ = method_;
  if (method_ == "auto") {
    last_method_ = tree_is_faster(codes) ? "tree" : "dense";
    // Sampling waits for the GPU, so a full sample decides for all later searches.
    if (codes.size(0) >= kSampledQueries) method_ = last_method_;
  }
  const pq::Search search{codes_view(codes), labels.mutable_data_ptr<int32_t>(),
                          distances.mutable_data_ptr<float>()};
  last_method_ == "tree" ? search_tree(search) : search_dense(search);
  return {labels, distances};
}

pq::Leaves PqIndex::leaves() {
  if (!slot_codes_.defined()) {
    pq::LeafLayout layout = pq::lay_out_leaves(codewords_view(host_codewords_),
                                               codes_view(host_centers_), at::get_num_threads());
    const Tensor order = copied_to(tables_, layout.codeword_order).view({shape_.m, 1, shape_.k});
    ranked_tables_ = tables_.gather(2, order.to(at::kLong).expand_as(tables_));
    ranks_ = copied_to(tables_, layout.ranks);
    labels_ = copied_to(tables_, layout.labels);
    slot_codes_ = host_centers_.to(tables_.device()).index_select(0, labels_);
  }
  return {shape_.m,
          shape_.k,
          static_cast<int>(host_centers_.size(0)),
          ranked_tables_.mutable_data_ptr<float>(),
          static_cast<int>(ranked_tables_.size(2)),
          static_cast<const uint32_t*>(ranks_.const_data_ptr()),
          labels_.const_data_ptr<int32_t>()};
}

int64_t PqIndex::tree_bytes() const {
  const pq::TreeLayout layout(static_cast<int>(host_centers_.size(0)), shape_.k);
  if (layout.levels == 0) return 0;
  return int64_t{shape_.m} * shape_.k * (layout.row_stride - shape_.k) * tables_.element_size();
}

pq::Tree PqIndex::tree() {
  if (has_bounds_) return pq::Tree(leaves());
  half_centers_.reset();
  const pq::TreeLayout layout(leaves().centers, shape_.k);
  const Tensor rows = empty_on(tables_, {shape_.m, shape_.k, layout.row_stride}, at::kFloat);
  if (rows.is_cpu()) prefer_huge_pages(rows.mutable_data_ptr(), rows.nbytes());
  rows.narrow(2, 0, shape_.k).copy_(ranked_tables_);
  ranked_tables_ = rows;
  has_bounds_ = true;

  const pq::Tree tree(leaves());
  const pq::TreeSource source{tables_.const_data_ptr<float>(), codes_view(slot_codes_)};
  if (tables_.is_cpu()) {
    pq::fill_bounds_cpu(tree, source, at::get_num_threads());
  } else {
    on_gpu(tables_, [&](auto stream) { pq::fill_bounds_cuda(tree, source, stream); });
  }
  return tree;
}

bool PqIndex::tree_is_faster(const Tensor& codes) {
  const int break_even = break_even_visits(shape_, host_centers_.size(0), codes.is_cpu());
  const int64_t step = ceil_div(codes.size(0), kSampledQueries);
  const Tensor sample = codes.slice(0, 0, std::nullopt, step).contiguous();
  const Tensor visits = empty_on(codes, {sample.size(0)}, at::kInt);
  auto* const counts = visits.mutable_data_ptr<int32_t>();
  const int limit = 4 * break_even + 1;
  if (codes.is_cpu()) {
    pq::count_visits_cpu(tree(), codes_view(sample), limit, counts, at::get_num_threads());
  } else {
    on_gpu(codes, [&](auto stream) {
      pq::count_visits_cuda(tree(), codes_view(sample), limit, counts, stream);
    });
  }
  return visits.sum().item<int64_t>() <= break_even * sample.size(0);
}

void PqIndex::search_tree(const pq::Search& search) {
  if (tables_.is_cpu()) return pq::search_tree_cpu(tree(), search, at::get_num_threads());
  on_gpu(tables_, [&](auto stream) { pq::search_tree_cuda(tree(), search, stream); });
}

pq::DenseCenters PqIndex::dense_centers() {
  if (!half_codewords_.defined()) {
    // Centring changes no distance, and shorter vectors have smaller rounding errors in float16.
    const Tensor wide = host_codewords_.to(at::kDouble);
    const Tensor centered = wide.sub(wide.mean(1, /*keepdim=*/true));
    const auto largest = centered.abs().max().item<double>();
    half_scale_ = largest > 0 ? pq::kHalfRange / largest : 1;
    const Tensor halves = centered.mul(half_scale_).to(at::kHalf);
    codeword_norms_ = halves.to(at::kDouble).square().sum(2).to(tables_.options());
    half_codewords_ = halves.to(tables_.device());
  }
  const pq::HalfCodewords codewords{shape_,
                                    static_cast<const uint16_t*>(half_codewords_.const_data_ptr()),
                                    codeword_norms_.const_data_ptr<float>(), half_scale_};
  const pq::Leaves bottom = leaves();
  const bool built = half_centers_.defined();
  if (!built) {
    center_norms_ = empty_on(tables_, {bottom.slots(), 2}, at::kFloat);
    half_centers_ =
        empty_on(tables_, {bottom.slots(), codewords.steps(), pq::kStepWidth}, at::kHalf);
  }
  const pq::DenseCenters centers{bottom, codewords, half_vectors(half_centers_, center_norms_)};
  if (!built) {
    on_gpu(tables_,
           [&](auto stream) { pq::decode_centers_cuda(centers, codes_view(slot_codes_), stream); });
  }
  return centers;
}

void PqIndex::search_dense(const pq::Search& search) {
  if (std::exchange(has_bounds_, false)) {
    ranked_tables_ = ranked_tables_.narrow(2, 0, shape_.k).clone(at::MemoryFormat::Contiguous);
  }
  if (tables_.is_cpu()) {
    return pq::search_dense_cpu(tables_.const_data_ptr<float>(), shape_.k,
                                codes_view(host_centers_), search, at::get_num_threads());
  }
  const int64_t slots = leaves().slots();
  const int64_t room = std::min(max_bytes_ - slots * decoded_bytes(shape_), kMaxScratchBytes);
  const int64_t query_bytes = decoded_bytes(shape_) + slots / pq::kGroupSlots * 4;
  const int64_t blocks = std::min(room / (query_bytes * pq::kVectorBlock),
                                  ceil_div<int64_t>(search.queries.count, pq::kVectorBlock));
  // With few centres, the exact check would visit all of them anyway, so skip the scores.
  if (blocks < 1 || host_centers_.size(0) <= 2 * pq::kGroupSlots) {
    return on_gpu(tables_, [&](auto stream) { pq::scan_leaves_cuda(leaves(), search, stream); });
  }

  const pq::DenseCenters centers = dense_centers();
  const int64_t batch = blocks * pq::kVectorBlock;
  const Tensor values =
      empty_on(tables_, {batch, centers.codewords.steps(), pq::kStepWidth}, at::kHalf);
  const Tensor norms = empty_on(tables_, {batch, 2}, at::kFloat);
  const Tensor scores = empty_on(tables_, {batch, centers.groups()}, at::kFloat);
  const pq::DenseScratch scratch{half_vectors(values, norms), scores.mutable_data_ptr<float>()};
  search.for_each_part(batch, [&](const pq::Search& part) {
    on_gpu(tables_, [&](auto stream) { pq::search_dense_cuda(centers, scratch, part, stream); });
  });
}

}  // namespace hotops::ops
