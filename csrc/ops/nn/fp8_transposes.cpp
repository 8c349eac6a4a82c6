#include "ops/nn/fp8_transposes.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "core/nn/fp8.h"
#include "ops/common/device.h"

namespace hotops::ops {
namespace {

using at::Tensor;

// Whole cache lines, and fewer shapes for cuBLAS to plan when the number of tokens varies.
constexpr int64_t kTokenAlignment = 128;

// One operand of nn::Fp8CommonScale. Without row scales, it is an absent one.
struct Rescaling {
  Rescaling() = default;
  Rescaling(const Tensor& of_rows, int64_t padded_rows, int64_t copies)
      : row_scales(of_rows.contiguous()),
        factors(empty_on(of_rows, {padded_rows}, at::kFloat)),
        scale(empty_on(of_rows, {copies}, at::kFloat)) {}

  [[nodiscard]] nn::Fp8CommonScale::Operand for_kernel() const {
    if (!row_scales.defined()) return {};
    return {floats_of(row_scales), factors.mutable_data_ptr<float>(),
            scale.mutable_data_ptr<float>()};
  }

  Tensor row_scales;
  Tensor factors;
  Tensor scale;
};

void find_common_scale(const Rescaling& first, const Rescaling& second) {
  const nn::Fp8CommonScale common{first.row_scales.size(0), first.factors.size(0),
                                  first.scale.size(0), first.for_kernel(), second.for_kernel()};
  if (first.scale.is_cuda()) {
    return on_gpu(first.scale, [&](auto stream) { nn::fp8_common_scale_cuda(common, stream); });
  }
  int largest = std::numeric_limits<int>::min();
  for (int64_t row = 0; row < common.rows; ++row) largest = std::max(largest, common.exponent(row));
  common.write(largest, 0, 1);
}

// Fills the columns of `output` from `first` to `end`.
void transpose_fp8_into(const Tensor& output, int64_t first, int64_t end, const Tensor& values,
                        const Tensor& factors) {
  const int64_t rows = values.size(0);
  if (values.is_cpu()) {
    const Tensor rescaled =
        Fp8Matrix{values, factors.narrow(0, first, rows)}.dequantized(at::kFloat);
    output.slice(1, first, end).zero_().narrow(1, 0, rows).copy_(as_fp8_bytes(rescaled).t());
    return;
  }
  const Tensor input = packed(values);
  on_gpu(input, [&](auto stream) {
    nn::fp8_transpose_cuda(
        {rows, end - first, input.size(1), input.const_data_ptr<uint8_t>(),
         floats_of(factors) + first, output.mutable_data_ptr<uint8_t>() + first, output.size(1)},
        stream);
  });
}

Fp8Matrix rescaled_transpose(std::span<const Fp8Matrix> parts, const Rescaling& rescaling) {
  const int64_t padded_rows = rescaling.factors.size(0);
  const Tensor output =
      empty_on(rescaling.factors, {parts[0].values.size(1), padded_rows}, at::kByte);
  int64_t first = 0;
  for (const Fp8Matrix& part : parts) {
    const int64_t end = &part == &parts.back() ? padded_rows : first + part.values.size(0);
    TORCH_INTERNAL_ASSERT(end % nn::kFp8Alignment == 0 && part.values.size(1) == output.size(0));
    transpose_fp8_into(output, first, end, part.values, rescaling.factors);
    first = end;
  }
  return {output, rescaling.scale};
}

}  // namespace

Fp8Matrix fp8_transposed(std::span<const Fp8Matrix> matrices) {
  std::vector<Tensor> parts;
  for (const Fp8Matrix& matrix : matrices) parts.push_back(matrix.scales);
  const Tensor scales = parts.size() == 1 ? parts[0] : at::cat(parts);
  const Rescaling rescaling(scales, scales.size(0) + fp8_padding(scales.size(0)),
                            matrices[0].values.size(1));
  find_common_scale(rescaling, {});
  return rescaled_transpose(matrices, rescaling);
}

std::pair<Fp8Matrix, Fp8Matrix> fp8_transposed_pair(const Fp8Matrix& a, const Fp8Matrix& b) {
  const int64_t padded_rows = ceil_div(a.values.size(0), kTokenAlignment) * kTokenAlignment;
  const Rescaling of_a(a.scales, padded_rows, 1);
  const Rescaling of_b(b.scales, padded_rows, 1);
  find_common_scale(of_a, of_b);
  return {rescaled_transpose({&a, 1}, of_a), rescaled_transpose({&b, 1}, of_b)};
}

}  // namespace hotops::ops
