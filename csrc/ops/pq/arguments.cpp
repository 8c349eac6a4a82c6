#include "ops/pq/arguments.h"

#include <ATen/ops/_assert_async.h>

namespace hotops::ops {
namespace {

// Keeps the indices of a row's cells within 32 bits.
constexpr int64_t kMaxColumns = 1 << 24;

pq::RowType row_type(const char* op, at::ScalarType type) {
  switch (type) {
    case at::kByte:
      return pq::RowType::kUInt8;
    case at::kShort:
      return pq::RowType::kInt16;
    case at::kHalf:
      return pq::RowType::kFloat16;
    case at::kBFloat16:
      return pq::RowType::kBFloat16;
    case at::kFloat:
      return pq::RowType::kFloat32;
    default:
      TORCH_CHECK_TYPE(type == at::kDouble, op,
                       ": expected rows to be uint8, int16, float16, bfloat16, float32 or float64, "
                       "but got ",
                       type);
      return pq::RowType::kFloat64;
  }
}

}  // namespace

void check_range(const char* op, const char* name, int64_t value, int64_t lowest, int64_t highest) {
  TORCH_CHECK_VALUE(value >= lowest && value <= highest, op, ": expected ", name, " from ", lowest,
                    " to ", highest, ", but got ", value);
}

at::Tensor checked_codewords(const char* op, const at::Tensor& codewords) {
  TORCH_CHECK_TYPE(codewords.scalar_type() == at::kFloat, op,
                   ": expected codewords to be float32, but got ", codewords.scalar_type());
  TORCH_CHECK_VALUE(
      codewords.dim() == 3 && codewords.numel() > 0 && codewords.size(1) <= pq::kMaxCodewords, op,
      ": expected codewords of shape [m, k, piece width] with k from 1 to ", pq::kMaxCodewords,
      ", but got ", codewords.sizes());
  TORCH_CHECK_VALUE(
      codewords.size(0) <= kMaxSubspaces && codewords.size(0) * codewords.size(2) <= kMaxColumns,
      op, ": expected m of at most ", kMaxSubspaces, " and vectors of at most ", kMaxColumns,
      " values, but got codewords of shape ", codewords.sizes());
  return codewords.detach().resolve_neg().contiguous();
}

at::Tensor checked_codes(const char* op, const char* name, const at::Tensor& codes, int64_t m,
                         int64_t k, const at::Tensor& neighbour) {
  check_same_device(op, name, codes, neighbour);
  TORCH_CHECK_TYPE(codes.scalar_type() == at::kByte, op, ": expected ", name,
                   " to be uint8, but got ", codes.scalar_type());
  TORCH_CHECK_VALUE(codes.dim() == 2 && codes.size(1) == m, op, ": expected ", name,
                    " of shape [rows, ", m, "], but got ", codes.sizes());
  if (k < pq::kMaxCodewords) {
    check_values(codes.lt(k), c10::str(op, ": expected ", name, " below k = ", k));
  }
  return codes.resolve_neg().contiguous();
}

pq::Rows checked_rows(const char* op, const at::Tensor& rows, const at::Tensor& codewords) {
  check_same_device(op, "codewords", codewords, rows);
  const int64_t columns = codewords.size(0) * codewords.size(2);
  TORCH_CHECK_VALUE(rows.dim() == 2 && rows.size(1) == columns, op,
                    ": expected rows of shape [rows, ", columns, "], but got ", rows.sizes());
  return {rows.const_data_ptr(), row_type(op, rows.scalar_type()), rows.size(0), rows.stride(0),
          rows.stride(1)};
}

at::Tensor checked_matrix(const char* op, const char* name, const at::Tensor& matrix,
                          at::ScalarType type) {
  TORCH_CHECK_TYPE(!matrix.is_complex(), op, ": expected real ", name, ", but got ",
                   matrix.scalar_type());
  TORCH_CHECK_VALUE(matrix.dim() == 2 && matrix.size(1) >= 1 && matrix.size(1) <= pq::kMaxFlatWidth,
                    op, ": expected ", name, " of shape [rows, columns] with 1 to ",
                    pq::kMaxFlatWidth, " columns, but got ", matrix.sizes());
  return matrix.detach().resolve_neg().to(type).contiguous();
}

void check_values(const at::Tensor& valid, const std::string& expectation) {
  if (valid.is_cuda()) return at::_assert_async(valid.all(), expectation);
  TORCH_CHECK_VALUE(valid.all().item<bool>(), expectation, ", but row ",
                    valid.logical_not().nonzero()[0][0].item<int64_t>(), " is not");
}

pq::Codewords codewords_view(const at::Tensor& codewords) {
  const auto size = [&](int dim) { return static_cast<int>(codewords.size(dim)); };
  return {{size(0), size(1), size(2)}, codewords.const_data_ptr<float>()};
}

pq::Codes codes_view(const at::Tensor& codes) {
  return {codes.const_data_ptr<uint8_t>(), codes.size(0), static_cast<int>(codes.size(1))};
}

pq::Vectors vectors_view(const at::Tensor& matrix) {
  return {matrix.const_data_ptr<float>(), matrix.size(0), static_cast<int>(matrix.size(1))};
}

}  // namespace hotops::ops
