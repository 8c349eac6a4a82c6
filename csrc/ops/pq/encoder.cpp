// The ops of the encoder: encoding, decoding and the steps of its training.
#include <ATen/ops/arange.h>

#include "core/pq/encode.h"
#include "core/pq/seed.h"
#include "ops/common/buffers.h"
#include "ops/pq/arguments.h"

namespace hotops::ops {
namespace {

using at::Tensor;

Tensor grouped(const Tensor& codewords) {
  const int64_t k = codewords.size(1);
  const int64_t groups = ceil_div<int64_t>(k, pq::kCodewordGroup);
  Tensor padded = codewords;
  if (k % pq::kCodewordGroup != 0) {
    const Tensor codes =
        at::arange(groups * pq::kCodewordGroup, codewords.options().dtype(at::kInt));
    padded = codewords.index_select(1, codes.clamp_max(k - 1));
  }
  return packed(padded.unflatten(1, {groups, pq::kCodewordGroup}).transpose(2, 3));
}

std::tuple<Tensor, Tensor> encode_with_errors(const Tensor& rows, const Tensor& any_codewords) {
  const Tensor codewords = checked_codewords("pq_encode", any_codewords);
  const pq::Rows vectors = checked_rows("pq_encode", rows, codewords);
  const Tensor groups = grouped(codewords);
  Tensor codes = empty_on(rows, {vectors.count, codewords.size(0)}, at::kByte);
  Tensor errors = empty_on(rows, codes.sizes(), at::kFloat);
  const pq::Encoding encoding{vectors, codewords_view(codewords), groups.const_data_ptr<float>(),
                              codes.mutable_data_ptr<uint8_t>(), errors.mutable_data_ptr<float>()};
  if (rows.is_cpu()) {
    pq::encode_cpu(encoding, at::get_num_threads());
  } else {
    on_gpu(rows, [&](auto stream) { pq::encode_cuda(encoding, stream); });
  }
  return {codes, errors};
}

Tensor encode(const Tensor& rows, const Tensor& codewords) {
  const auto [codes, errors] = encode_with_errors(rows, codewords);
  check_values(errors.lt(pq::kInfinity),
               "pq_encode: expected rows at a finite float32 distance from the codewords");
  return codes;
}

Tensor decode(const Tensor& any_codes, const Tensor& any_codewords) {
  const Tensor codewords = checked_codewords("pq_decode", any_codewords);
  const pq::Codewords view = codewords_view(codewords);
  const Tensor codes = checked_codes("pq_decode", "codes", any_codes, view.m, view.k, codewords);
  Tensor vectors = empty_on(codes, {codes.size(0), view.columns()}, at::kFloat);
  for_each_cell(codes, pq::Decode{codes_view(codes), view, vectors.mutable_data_ptr<float>()},
                codes.size(0), view.m);
  return vectors;
}

void add_residuals(const Tensor& rows, const Tensor& any_codes, const Tensor& any_codewords,
                   const Tensor& any_scales, const Tensor& sums) {
  constexpr const char* kOp = "_pq_add_residuals";
  const Tensor codewords = checked_codewords(kOp, any_codewords);
  const pq::Codewords view = codewords_view(codewords);
  const pq::Rows vectors = checked_rows(kOp, rows, codewords);
  const Tensor codes = checked_codes(kOp, "codes", any_codes, view.m, view.k, rows);
  check_tensor(kOp, "codes", codes, {vectors.count, view.m}, at::kByte, rows);
  check_tensor(kOp, "scales", any_scales, {view.columns()}, at::kDouble, rows);
  check_tensor(kOp, "sums", sums, {view.m, view.k, view.width + 1}, at::kLong, rows);
  const Tensor scales = any_scales.contiguous();

  // On the GPU, copies of the sums spread the atomic additions to a popular codeword.
  constexpr int64_t kCopiedSums = 1 << 18;
  const int64_t workers = rows.is_cpu() ? at::get_num_threads()
                                        : std::clamp<int64_t>(kCopiedSums / sums.numel(), 1, 64);
  const Tensor copies = sums.new_zeros({workers, view.m, view.k, view.width + 1});
  const pq::AddResiduals step{vectors, codes_view(codes), view, scales.const_data_ptr<double>(),
                              copies.mutable_data_ptr<int64_t>()};
  for_each_cell(rows, step, vectors.count, view.columns() + view.m, static_cast<int>(workers));
  sums.add_(copies.sum(0));
}

Tensor seed_codewords(const Tensor& pieces, const Tensor& old_codewords, const Tensor& any_live,
                      int64_t seed, int64_t round, int64_t first_subspace) {
  constexpr const char* kOp = "_pq_seed";
  check_range(kOp, "round", round, 0, UINT32_MAX);
  check_range(kOp, "first_subspace", first_subspace, 0, kMaxSubspaces - 1);
  Tensor codewords = checked_codewords(kOp, old_codewords).clone();
  const pq::Shape shape = codewords_view(codewords);
  const int64_t count = pieces.dim() == 3 ? pieces.size(1) : 0;
  TORCH_CHECK_VALUE(count >= 1 && count <= pq::kMaxSeedPieces, kOp, ": expected 1 to ",
                    pq::kMaxSeedPieces, " pieces in each subspace, but got ", pieces.sizes());
  check_tensor(kOp, "pieces", pieces, {shape.m, count, shape.width}, at::kFloat, codewords);
  check_tensor(kOp, "live", any_live, {shape.m, shape.k}, at::kBool, codewords);

  const Tensor columns = pieces.transpose(1, 2).contiguous();
  const Tensor live = any_live.contiguous();
  const Tensor nearest = empty_on(pieces, {shape.m, count}, at::kFloat);
  const Tensor trials = empty_on(pieces, {shape.m, shape.width, pq::kSeedTrials}, at::kFloat);
  const pq::Seeding seeding{.shape = shape,
                            .count = static_cast<int>(count),
                            .pieces = columns.const_data_ptr<float>(),
                            .live = live.const_data_ptr<bool>(),
                            .seed = static_cast<uint64_t>(seed),
                            .round = static_cast<uint32_t>(round),
                            .first_subspace = static_cast<int>(first_subspace),
                            .codewords = codewords.mutable_data_ptr<float>(),
                            .nearest = nearest.mutable_data_ptr<float>(),
                            .trials = trials.mutable_data_ptr<float>()};
  if (pieces.is_cpu()) {
    pq::seed_cpu(seeding, at::get_num_threads());
  } else {
    on_gpu(pieces, [&](auto stream) { pq::seed_cuda(seeding, stream); });
  }
  return codewords;
}

Tensor row_keys(const Tensor& neighbour, int64_t first_row, int64_t count, int64_t seed,
                int64_t draw) {
  check_range("_pq_row_keys", "count", count, 0, INT64_MAX);
  check_range("_pq_row_keys", "first_row", first_row, 0, INT64_MAX - count);
  Tensor keys = empty_on(neighbour, {count}, at::kLong);
  const pq::DrawRowKeys step{first_row, static_cast<uint64_t>(seed), static_cast<uint64_t>(draw),
                             keys.mutable_data_ptr<int64_t>()};
  for_each_cell(keys, step, count, 1);
  return keys;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_pq_op(library, "pq_encode(Tensor rows, Tensor codewords) -> Tensor", encode);
  define_pq_op(library, "pq_decode(Tensor codes, Tensor codewords) -> Tensor", decode);
  define_pq_op(library, "_pq_encode(Tensor rows, Tensor codewords) -> (Tensor, Tensor)",
               encode_with_errors);
  define_pq_op(library,
               "_pq_add_residuals(Tensor rows, Tensor codes, Tensor codewords, Tensor scales, "
               "Tensor(a!) sums) -> ()",
               add_residuals);
  define_pq_op(library,
               "_pq_seed(Tensor pieces, Tensor codewords, Tensor live, int seed, int round, "
               "int first_subspace=0) -> Tensor",
               seed_codewords);
  define_pq_op(
      library,
      "_pq_row_keys(Tensor neighbour, int first_row, int count, int seed, int draw) -> Tensor",
      row_keys);
}

}  // namespace hotops::ops
