// The grouped matmuls of matmul.h: on our GEMM where there is one, and else on torch's.
#include <ATen/TensorOperators.h>
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/embedding_bag.h>
#include <ATen/ops/searchsorted.h>

#ifdef HOTOPS_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#endif

#include <algorithm>

#include "ops/common/hopper_gemm.h"
#include "ops/common/matmul.h"

namespace hotops::ops {
namespace {

using at::Tensor;

// Both grouped GEMMs take dense rows that start at multiples of 16 bytes. This pads the last `dims`
// dims with zeros to such sizes, and copies only if it has to.
Tensor padded_for_groups(const Tensor& tensor, int64_t dims) {
  const int64_t multiple = 16 / tensor.element_size();
  at::DimVector shape(tensor.sizes());
  for (int64_t dim = tensor.dim() - dims; dim < tensor.dim(); ++dim) {
    shape[dim] = ceil_div(shape[dim], multiple) * multiple;
  }
  const bool fits = tensor.sizes() == at::IntArrayRef(shape);
  // is_contiguous() ignores the stride of a single row, which the GEMMs don't.
  if (fits && tensor.is_contiguous() && tensor.stride(-2) == shape.back() && is_aligned(tensor)) {
    return tensor;
  }
  Tensor padded = fits ? tensor.new_empty(shape) : tensor.new_zeros(shape);
  padded.narrow(-2, 0, tensor.size(-2)).narrow(-1, 0, tensor.size(-1)).copy_(tensor);
  return padded;
}

constexpr int64_t kShortBlockRows = 256;

Tensor group_starts(const Tensor& ends) { return at::constant_pad_nd(ends, {1, -1}); }

// Cuts the groups into blocks of at most the average group's size, for one batched matmul. Padding
// then at most doubles the rows, so the host needn't know the groups' sizes.
class RowBlocks {
 public:
  RowBlocks(const Tensor& ends, int64_t rows, int64_t most_block_rows)
      : rows_(rows),
        size_(std::min(ceil_div(rows, ends.size(0)), most_block_rows)),
        ends_(ends.to(at::kLong)),
        starts_(group_starts(ends_)) {
    const Tensor block_ends = (ends_ - starts_ + (size_ - 1)).div(size_, "trunc").cumsum(0);
    const Tensor blocks = up_to(ends.size(0) + rows / size_);
    first_blocks_ = group_starts(block_ends);
    groups_ = group_of(blocks, block_ends);
    const Tensor firsts = starts_.take(groups_) + (blocks - first_blocks_.take(groups_)) * size_;
    sources_ = firsts.unsqueeze(1) + up_to(size_);
    sources_.masked_fill_(sources_ >= ends_.take(groups_).unsqueeze(1), rows);
  }

  [[nodiscard]] Tensor times(const Tensor& rows, const Tensor& matrices) const {
    const Tensor results = cut(rows).bmm(matrices.index_select(0, groups_)).flatten(0, 1);
    const Tensor all = up_to(rows_);
    const Tensor groups = group_of(all, ends_);
    const Tensor places = first_blocks_.take(groups) * size_ + all - starts_.take(groups);
    return results.index_select(0, places.clamp_max(results.size(0) - 1));
  }

  [[nodiscard]] Tensor sums_of_products(const Tensor& a, const Tensor& b) const {
    const Tensor products = cut(a).mT().bmm(cut(b)).flatten(1);
    const Tensor sums =
        std::get<0>(at::embedding_bag(products, up_to(products.size(0)), first_blocks_));
    return sums.view({-1, a.size(1), b.size(1)});
  }

 private:
  [[nodiscard]] Tensor up_to(int64_t end) const { return at::arange(end, ends_.options()); }

  static Tensor group_of(const Tensor& indices, const Tensor& ends) {
    return at::searchsorted(ends, indices, /*out_int32=*/false, /*right=*/true)
        .clamp_max_(ends.size(0) - 1);
  }

  // [blocks, size, width], with zeros after a group's end.
  [[nodiscard]] Tensor cut(const Tensor& rows) const {
    return at::constant_pad_nd(rows, {0, 0, 0, 1})
        .index_select(0, sources_.flatten())
        .view({-1, size_, rows.size(1)});
  }

  int64_t rows_;
  int64_t size_;
  Tensor ends_;
  Tensor starts_;
  Tensor first_blocks_;
  Tensor groups_;
  Tensor sources_;
};

// 0 unless the tensor is bfloat16 and on a GPU.
int bfloat16_gpu_generation([[maybe_unused]] const Tensor& operand) {
  int major = 0;
#ifdef HOTOPS_WITH_CUDA
  if (operand.is_cuda() && operand.scalar_type() == at::kBFloat16) {
    C10_CUDA_CHECK(
        cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, operand.get_device()));
  }
#endif
  return major;
}

// Outside bfloat16 on 9.x and 10.x, torch reads the groups' sizes back and launches a matmul for
// each. Blocks cost up to twice the arithmetic and a copy of the weights, so for large groups
// torch's way is preferred, although it waits for the GPU.
bool prefers_blocks(const Tensor& rows, int64_t groups, int64_t columns) {
  constexpr int64_t kMostGroups = 1023;  // that torch takes
  // A batched matmul doesn't split a long sum, as torch's plain one does for accuracy.
  constexpr int64_t kSmallWidth = 1024;
  constexpr int64_t kProductsInALaunchTime = int64_t{1} << 28;
  if (groups > kMostGroups) return true;
  if (!rows.is_cuda()) return portable_only();
  const int generation = bfloat16_gpu_generation(rows);
  if (generation == 9 || generation == 10) return false;
  bool is_captured = false;
#ifdef HOTOPS_WITH_CUDA
  const c10::cuda::CUDAGuard guard(rows.device());
  is_captured = c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
#endif
  return is_captured || (std::max(rows.size(1), columns) <= kSmallWidth &&
                         rows.numel() / groups * columns <= kProductsInALaunchTime);
}

bool uses_hopper_gemm(const Tensor& rows) {
  return has_hopper_gemm(rows) && rows.size(0) <= gemm::kMaxExtent;
}

}  // namespace

Tensor grouped_gemm(const Tensor& rows, const Tensor& matrices, const Tensor& ends) {
  const int64_t columns = matrices.size(2);
  if (rows.numel() == 0 || matrices.numel() == 0) return rows.new_zeros({rows.size(0), columns});
  const bool is_ours =
      uses_hopper_gemm(rows) &&
      ends.size(0) * (std::max(rows.size(1), columns) + gemm::kAlignment) <= gemm::kMaxExtent;
  if (!is_ours && prefers_blocks(rows, ends.size(0), columns)) {
    return RowBlocks(ends, rows.size(0), rows.size(0)).times(rows, matrices);
  }
  const Tensor left = padded_for_groups(rows, 1);
  const Tensor right = is_column_major(matrices) ? padded_for_groups(matrices.mT(), 2).mT()
                                                 : padded_for_groups(matrices, 2);
  const Tensor result =
      is_ours ? hopper_gemm(left, right, ends) : at::_grouped_mm(left, right, ends);
  return result.narrow(1, 0, columns).contiguous();
}

Tensor grouped_gemm_over_rows(const Tensor& a, const Tensor& b, const Tensor& ends) {
  if (a.numel() == 0 || b.numel() == 0) return a.new_zeros({ends.size(0), a.size(1), b.size(1)});
  const bool is_ours = uses_hopper_gemm(a);
  if (!is_ours && prefers_blocks(a, ends.size(0), b.size(1))) {
    // Short blocks sum more accurately. At this size, a block's product takes no more memory
    // than its operands.
    const int64_t block_rows = std::max(kShortBlockRows, std::min(a.size(1), b.size(1)));
    return RowBlocks(ends, a.size(0), block_rows).sums_of_products(a, b);
  }
  // Only in this layout may a group of torch's have any number of rows.
  const Tensor left = padded_for_groups(a, 1).t();
  const Tensor right = padded_for_groups(b, 1);
  const Tensor result =
      is_ours ? hopper_gemm(left, right, ends) : at::_grouped_mm(left, right, ends);
  // In some releases of torch, the kernel for these GPUs stores stale accumulators as an empty sum.
  const int generation = bfloat16_gpu_generation(a);
  if (generation == 10 || generation == 11 || portable_only()) {
    result.masked_fill_((group_starts(ends) == ends).view({-1, 1, 1}), 0);
  }
  return result.narrow(1, 0, a.size(1)).narrow(2, 0, b.size(1)).contiguous();
}

}  // namespace hotops::ops
