// The bookkeeping of near_duplicates. It runs on the CPU, whichever device found the pairs.
#include "core/pq/duplicates.h"

#include <ATen/MemoryOverlap.h>

#include "ops/common/buffers.h"
#include "ops/pq/arguments.h"

namespace hotops::ops {
namespace {

constexpr const char* kResolveOp = "_pq_resolve_pairs";

void check_pair_order(const pq::NearPairs& pairs, int64_t rows) {
  int64_t previous = 0;
  for (int64_t pair = 0; pair < pairs.count; ++pair) {
    const int64_t earlier = pairs.earlier[pair];
    const int64_t later = pairs.later[pair];
    TORCH_CHECK_VALUE(previous <= earlier && earlier < later && later < rows, kResolveOp,
                      ": expected pairs with 0 <= earlier < later < ", rows,
                      ", sorted by earlier, but pair ", pair, " is (", earlier, ", ", later, ")");
    previous = earlier;
  }
}

// Updates `alive`, `undecided` and `representatives`, and returns what is left of `masks`.
at::Tensor resolve_pairs(const at::Tensor& any_earlier, const at::Tensor& any_later,
                         const at::Tensor& masks, const at::Tensor& alive,
                         const at::Tensor& undecided, const at::Tensor& representatives,
                         int64_t main_mask) {
  TORCH_CHECK_VALUE(alive.is_cpu(), kResolveOp, ": expected CPU tensors, but got ", alive.device());
  const int64_t count = masks.numel();
  const int64_t rows = alive.numel();
  check_tensor(kResolveOp, "earlier", any_earlier, {count}, at::kLong, alive);
  check_tensor(kResolveOp, "later", any_later, {count}, at::kLong, alive);
  check_tensor(kResolveOp, "masks", masks, {count}, at::kInt, alive);
  check_tensor(kResolveOp, "alive", alive, {rows}, at::kInt, alive);
  check_tensor(kResolveOp, "undecided", undecided, {rows}, at::kInt, alive);
  check_tensor(kResolveOp, "representatives", representatives, {rows}, at::kLong, alive);
  check_range(kResolveOp, "main_mask", main_mask, 1, INT32_MAX);
  const at::Tensor earlier = any_earlier.contiguous();
  const at::Tensor later = any_later.contiguous();
  for (const at::Tensor& written : {alive, undecided, representatives}) {
    TORCH_CHECK_VALUE(written.is_contiguous(), kResolveOp,
                      ": expected alive, undecided and representatives to be contiguous");
    at::assert_no_overlap(written, earlier);
    at::assert_no_overlap(written, later);
  }

  at::Tensor waiting = masks.clone(at::MemoryFormat::Contiguous);
  const pq::NearPairs pairs{count, earlier.const_data_ptr<int64_t>(),
                            later.const_data_ptr<int64_t>(), waiting.mutable_data_ptr<int32_t>()};
  check_pair_order(pairs, rows);
  pq::resolve_near_pairs(
      pairs, {alive.mutable_data_ptr<int32_t>(), undecided.mutable_data_ptr<int32_t>(),
              representatives.mutable_data_ptr<int64_t>(), static_cast<int32_t>(main_mask)});
  return waiting;
}

// Fills `visits`, and returns where those of each label end.
at::Tensor sort_by_label(const at::Tensor& any_labels, const at::Tensor& visits) {
  constexpr const char* kOp = "_pq_sort_visits";
  TORCH_CHECK_VALUE(
      any_labels.is_cpu() && any_labels.dim() == 2 && any_labels.scalar_type() == at::kUInt16, kOp,
      ": expected labels to be a uint16 matrix on the CPU");
  check_range(kOp, "the number of probes", any_labels.size(1), 1, 1 << pq::kProbeBits);
  check_tensor(kOp, "visits", visits, {any_labels.numel()}, at::kLong, any_labels);
  TORCH_CHECK_VALUE(visits.is_contiguous(), kOp, ": expected visits to be contiguous");
  const at::Tensor labels = any_labels.contiguous();
  at::assert_no_overlap(visits, labels);
  at::Tensor ends = empty_on(labels, {pq::kProbeLabels}, at::kLong);
  pq::sort_visits({labels.const_data_ptr<uint16_t>(), labels.size(0), labels.size(1)},
                  visits.mutable_data_ptr<int64_t>(), ends.mutable_data_ptr<int64_t>(),
                  at::get_num_threads());
  return ends;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_pq_op(library, "_pq_sort_visits(Tensor labels, Tensor(a!) visits) -> Tensor",
               sort_by_label);
  define_pq_op(library,
               "_pq_resolve_pairs(Tensor earlier, Tensor later, Tensor masks, Tensor(a!) alive, "
               "Tensor(b!) undecided, Tensor(c!) representatives, int main_mask) -> Tensor",
               resolve_pairs);
}

}  // namespace hotops::ops
