#include "ops/pq/flat_filter.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>

#include "core/pq/flat_cpu.h"
#include "core/pq/flat_cuda.h"
#include "ops/common/buffers.h"
#include "ops/common/device.h"

namespace hotops::ops {

using at::Tensor;

Tensor FlatFilter::measure(const Tensor& all_rows, const Part& part) const {
  const Tensor distances = empty_on(all_rows, part.pairs.sizes(), at::kFloat);
  const pq::Vectors all = vectors_view(all_rows), vectors = vectors_view(vectors_);
  const pq::Vectors rows{all[part.start], part.usable.numel(), all.width};
  const auto* pairs = part.pairs.const_data_ptr<int64_t>();
  auto* out = distances.mutable_data_ptr<float>();
  if (all_rows.is_cpu()) {
    pq::measure_pairs_cpu(rows, vectors, pairs, distances.numel(), out);
  } else {
    on_gpu(all_rows, [&](auto stream) {
      pq::measure_pairs_cuda(rows, vectors, pairs, distances.numel(), out, stream);
    });
  }
  return distances;
}

std::tuple<Tensor, Tensor> FlatFilter::nearest(const Tensor& rows, int64_t count) const {
  const Tensor all_labels = empty_on(rows, {rows.size(0), count}, at::kInt);
  const Tensor all_distances = empty_on(rows, all_labels.sizes(), at::kFloat);
  find_candidates(rows, {count, 0}, [&](const Part& part) {
    const auto& [start, usable, pairs] = part;
    const Tensor distances = measure(rows, part);
    // The pairs are in order, so a stable sort leaves ties with the lowest index first.
    const Tensor keys =
        pairs.bitwise_and(-pq::kPairsOfARow) + distances.view(at::kInt).bitwise_and(INT32_MAX);
    const Tensor firsts =
        at::searchsorted(pairs, at::arange(usable.numel(), pairs.options()) * pq::kPairsOfARow);
    const Tensor chosen = keys.argsort(/*stable=*/true, 0)
                              .take(firsts.unsqueeze(1) + at::arange(count, pairs.options()));
    const Tensor unusable = usable.logical_not().unsqueeze(1);
    all_labels.narrow(0, start, usable.numel())
        .copy_(pairs.take(chosen).bitwise_and_(pq::kPairsOfARow - 1).masked_fill_(unusable, 0));
    all_distances.narrow(0, start, usable.numel())
        .copy_(distances.take(chosen).masked_fill_(unusable, pq::kInfinity));
  });
  return {all_labels, all_distances};
}

std::tuple<Tensor, Tensor, Tensor> FlatFilter::within(const Tensor& rows, float radius) const {
  std::vector<Tensor> all_rows, all_vectors, all_distances;
  find_candidates(rows, {0, radius}, [&](const Part& part) {
    const Tensor distances = measure(rows, part);
    const Tensor kept = (distances <= radius).nonzero().select(1, 0);
    const Tensor pairs = part.pairs.index_select(0, kept);
    all_rows.push_back(pairs.div(pq::kPairsOfARow, "floor").add_(part.start));
    all_vectors.push_back(pairs.bitwise_and(pq::kPairsOfARow - 1));
    all_distances.push_back(distances.index_select(0, kept));
  });
  const auto joined = [&](const std::vector<Tensor>& parts, at::ScalarType type) {
    if (parts.empty()) return empty_on(rows, {0}, type);
    return parts.size() == 1 ? parts.front() : at::cat(parts);
  };
  return {joined(all_rows, at::kLong), joined(all_vectors, at::kLong),
          joined(all_distances, at::kFloat)};
}

}  // namespace hotops::ops
