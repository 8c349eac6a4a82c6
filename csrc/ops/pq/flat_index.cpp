// torch.classes.hotops._FlatIndex: exact search among float32 vectors, on any device.
#include "core/pq/flat_cpu.h"
#include "ops/common/buffers.h"
#include "ops/common/without_autocast.h"
#include "ops/pq/arguments.h"
#include "ops/pq/flat_fused.h"
#include "ops/pq/flat_matmul.h"

namespace hotops::ops {
namespace {

using at::Tensor;

// Rows that are searched many times, with the work that doesn't depend on the vectors already done.
// It doesn't copy them, so they must not change.
struct FlatRows : torch::CustomClassHolder {
  Tensor rows;
  Tensor origin;  // of `rounded`; undefined if there is none
  Float16Rows rounded;
};

// It copies its vectors, which may then be changed.
class FlatIndex : public torch::CustomClassHolder {
 public:
  // `method` is "auto", or "matmul" to take the path of older GPUs on any device.
  FlatIndex(const Tensor& vectors, std::string method, int64_t scratch_bytes,
            const FlatIndex* like = nullptr)
      : vectors_(checked_vectors(vectors, like != nullptr && like->fused_)),
        origin_(like != nullptr ? like->origin_ : amid(vectors_)),
        method_(std::move(method)),
        scratch_bytes_(scratch_bytes) {
    const WithoutAutocast without_autocast;
    TORCH_CHECK_VALUE(method_ == "auto" || method_ == "matmul", kOp,
                      ": expected method to be 'auto' or 'matmul', but got '", method_, "'");
    if (method_ == "auto" && vectors_.is_cpu()) {
      cpu_.emplace(vectors_view(vectors_), origin_.const_data_ptr<float>(), at::get_num_threads());
    } else if (method_ == "auto" && FlatFused::runs_on(vectors_)) {
      fused_.emplace(vectors_, origin_, scratch_bytes);
    } else {
      matmul_.emplace(vectors_, origin_, scratch_bytes);
    }
  }

  // An index of other vectors, which can use the work of this one's `prepare`. On Hopper it doesn't
  // wait for the GPU, so a value that is too large trips a device assertion.
  [[nodiscard]] c10::intrusive_ptr<FlatIndex> with_vectors(const Tensor& vectors) const {
    return c10::make_intrusive<FlatIndex>(checked_like_ours("vectors", vectors), method_,
                                          scratch_bytes_, this);
  }

  [[nodiscard]] c10::intrusive_ptr<FlatRows> prepare(const Tensor& any_rows) const {
    auto prepared = c10::make_intrusive<FlatRows>();
    prepared->rows = checked_like_ours("rows", any_rows);
    if (fused_) {
      prepared->origin = origin_;
      prepared->rounded = fused_->rounded(prepared->rows);
    }
    return prepared;
  }

  // As `nearest` with a count of 1, but both results are [rows].
  [[nodiscard]] std::tuple<Tensor, Tensor> assign(
      const c10::intrusive_ptr<FlatRows>& prepared) const {
    if (fused_ && prepared->origin.is_same(origin_)) {
      return fused_->assign(prepared->rows, &prepared->rounded);
    }
    const auto [labels, distances] = nearest(prepared->rows, 1);
    return {labels.squeeze(1), distances.squeeze(1)};
  }

  // int32 labels and float32 squared distances, both [rows, count].
  [[nodiscard]] std::tuple<Tensor, Tensor> nearest(const Tensor& any_rows, int64_t count) const {
    const WithoutAutocast without_autocast;
    const Tensor rows = checked_like_ours("rows", any_rows);
    check_range(kOp, "count", count, 1, vectors_.size(0));
    if (fused_ && count == 1) {
      const auto [labels, distances] = fused_->assign(rows, nullptr);
      return {labels.unsqueeze(1), distances.unsqueeze(1)};
    }
    if (!cpu_) return filter().nearest(rows, count);
    Tensor labels = empty_on(rows, {rows.size(0), count}, at::kInt);
    Tensor distances = empty_on(rows, labels.sizes(), at::kFloat);
    cpu_->nearest(vectors_view(rows), static_cast<int>(count), labels.mutable_data_ptr<int32_t>(),
                  distances.mutable_data_ptr<float>(), at::get_num_threads());
    return {labels, distances};
  }

  // The int64 row and vector, and the squared distance, of each pair up to `any_radius`.
  [[nodiscard]] std::tuple<Tensor, Tensor, Tensor> within(const Tensor& any_rows,
                                                          double any_radius) const {
    const WithoutAutocast without_autocast;
    const Tensor rows = checked_like_ours("rows", any_rows);
    TORCH_CHECK_VALUE(any_radius >= 0, kOp, ": expected a radius of 0 or more, but got ",
                      any_radius);
    const float radius = pq::float_at_most(any_radius);
    if (!cpu_) return filter().within(rows, radius);
    const std::vector<pq::Neighbour> pairs =
        cpu_->within(vectors_view(rows), radius, at::get_num_threads());
    const auto column = [&]<class T>(T /*kind*/, auto member) {
      Tensor out = empty_on(rows, {std::ssize(pairs)}, c10::CppTypeToScalarType<T>::value);
      std::ranges::transform(pairs, out.mutable_data_ptr<T>(), member);
      return out;
    };
    return {column(int64_t{}, &pq::Neighbour::row), column(int64_t{}, &pq::Neighbour::vector),
            column(float{}, &pq::Neighbour::distance)};
  }

 private:
  static constexpr const char* kOp = "_FlatIndex";

  static Tensor checked_vectors(const Tensor& given, bool kernel_checks_values) {
    Tensor vectors = checked_matrix(kOp, "vectors", given);
    check_range(kOp, "the number of vectors", vectors.size(0), 1, int64_t{1} << 30);
    if (!kernel_checks_values) {
      const auto [low, high] = vectors.aminmax();
      const auto largest = low.neg().maximum(high).item<double>();
      const double limit = pq::largest_flat_value(vectors.size(1));
      TORCH_CHECK_VALUE(largest <= limit, kOp, ": expected vectors of numbers up to ", limit,
                        " in magnitude, but got ", largest);
    }
    return vectors.is_alias_of(given) ? vectors.clone() : vectors;
  }

  // A median, as one far outlier would pull a mean away from all the other vectors.
  static Tensor amid(const Tensor& vectors) {
    // The GPU's bounds gain more from a good origin, and it sorts a larger sample as fast.
    const int64_t count = vectors.is_cpu() ? 31 : 127;
    const Tensor sample = vectors.slice(0, 0, {}, ceil_div(vectors.size(0), count));
    // torch's own median is refused on the GPU in deterministic mode.
    return std::get<0>(sample.sort(0))[sample.size(0) / 2].clone(at::MemoryFormat::Contiguous);
  }

  [[nodiscard]] Tensor checked_like_ours(const char* name, const Tensor& given) const {
    check_same_device(kOp, name, given, vectors_);
    Tensor matrix = checked_matrix(kOp, name, given);
    TORCH_CHECK_VALUE(matrix.size(1) == vectors_.size(1), kOp, ": expected ", name, " of ",
                      vectors_.size(1), " columns, but got ", matrix.size(1));
    return matrix;
  }

  [[nodiscard]] const FlatFilter& filter() const {
    if (fused_) return *fused_;
    return *matmul_;
  }

  Tensor vectors_;
  Tensor origin_;
  std::string method_;
  int64_t scratch_bytes_;
  // One of these does the work.
  std::optional<pq::FlatCpu> cpu_;
  std::optional<FlatFused> fused_;
  std::optional<FlatMatmul> matmul_;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  library.class_<FlatRows>("_FlatRows");
  library.class_<FlatIndex>("_FlatIndex")
      .def(torch::init<Tensor, std::string, int64_t>())
      .def("with_vectors", &FlatIndex::with_vectors)
      .def("prepare", &FlatIndex::prepare)
      .def("assign", &FlatIndex::assign)
      .def("nearest", &FlatIndex::nearest)
      .def("within", &FlatIndex::within);
}

}  // namespace hotops::ops
