#include "ops/ngram/hash.h"

#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>
#include <limits>

#include "ops/common/core_errors.h"
#include "ops/common/device.h"

namespace hotops::ops {
namespace {

using at::Tensor;

constexpr const char* kHashOp = "ngram_hash";

void check_shape(const char* name, const Tensor& tensor, at::IntArrayRef shape) {
  TORCH_CHECK_VALUE(tensor.sizes() == shape, kHashOp, ": expected ", name, " of shape ", shape,
                    ", but got ", tensor.sizes());
}

void check_indices(const char* name, const Tensor& tensor, const Tensor& input_ids) {
  check_same_device(kHashOp, name, tensor, input_ids);
  TORCH_CHECK_TYPE(tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kInt, kHashOp,
                   ": expected ", name, " to be int32 or int64, but got ", tensor.scalar_type());
}

Tensor contiguous_constant(const char* name, const Tensor& tensor, at::IntArrayRef shape,
                           const Tensor& input_ids) {
  check_same_device(kHashOp, name, tensor, input_ids);
  TORCH_CHECK_TYPE(tensor.scalar_type() == at::kLong, kHashOp, ": expected ", name,
                   " to be int64, but got ", tensor.scalar_type());
  check_shape(name, tensor, shape);
  return tensor.contiguous();
}

ngram::IntegerMatrix view_of(const Tensor& tensor) {
  return {.data = tensor.const_data_ptr(),
          .element_bytes = static_cast<int>(tensor.element_size()),
          .row_stride = tensor.stride(0),
          .column_stride = tensor.stride(-1)};
}

// Checks and fills in every field but the pointers.
ngram::HashConstants checked_layout(const Tensor& primes, at::IntArrayRef orders,
                                    int64_t vocab_size, int64_t pad_id) {
  const auto is_order = [](int64_t order) { return order >= 1 && order <= ngram::kMaxOrder; };
  const auto order_count = static_cast<int64_t>(orders.size());
  TORCH_CHECK_VALUE(is_order(order_count) && std::all_of(orders.begin(), orders.end(), is_order),
                    kHashOp, ": expected 1 to ", ngram::kMaxOrder, " orders, each from 1 to ",
                    ngram::kMaxOrder, ", but got ", orders);
  TORCH_CHECK_VALUE(primes.dim() == 2 && primes.numel() > 0 && primes.size(1) % order_count == 0 &&
                        primes.numel() <= std::numeric_limits<int>::max(),
                    kHashOp, ": expected primes of shape [layers, ", order_count,
                    " * heads], but got ", primes.sizes());
  TORCH_CHECK_VALUE(pad_id >= 0 && pad_id < vocab_size, kHashOp,
                    ": expected pad_id from 0 to below vocab_size, ", vocab_size, ", but got ",
                    pad_id);

  ngram::HashConstants constants{
      .vocab_size = vocab_size,
      .pad_id = pad_id,
      .order_count = static_cast<int>(order_count),
      .max_order = static_cast<int>(*std::max_element(orders.begin(), orders.end())),
      .layers = static_cast<int>(primes.size(0)),
      .heads = static_cast<int>(primes.size(1) / order_count)};
  std::copy(orders.begin(), orders.end(), constants.orders.begin());
  return constants;
}

ngram::TokenBatch checked_batch(const Tensor& input_ids, const OptionalTensor& cu_seqlens,
                                const OptionalTensor& mask, const OptionalTensor& history,
                                int max_order) {
  TORCH_CHECK_VALUE(input_ids.dim() == 2, kHashOp,
                    ": expected input_ids of shape [batch, seq], but got ", input_ids.sizes());
  check_indices("input_ids", input_ids, input_ids);
  ngram::TokenBatch batch{
      .rows = input_ids.size(0), .length = input_ids.size(1), .ids = view_of(input_ids)};

  if (cu_seqlens) {
    check_indices("cu_seqlens", *cu_seqlens, input_ids);
    TORCH_CHECK_VALUE(cu_seqlens->dim() == 1 && cu_seqlens->numel() > 0, kHashOp,
                      ": expected cu_seqlens of shape [documents + 1], but got ",
                      cu_seqlens->sizes());
    batch.documents = cu_seqlens->numel() - 1;
    batch.cu_seqlens = view_of(*cu_seqlens);
  }
  if (mask) {
    check_same_device(kHashOp, "mask", *mask, input_ids);
    const at::ScalarType type = mask->scalar_type();
    TORCH_CHECK_TYPE(
        type == at::kBool || type == at::kByte || type == at::kInt || type == at::kLong, kHashOp,
        ": expected mask to be bool, uint8, int32 or int64, but got ", type);
    check_shape("mask", *mask, input_ids.sizes());
    batch.mask = view_of(*mask);
  }
  if (history) {
    check_indices("history", *history, input_ids);
    check_shape("history", *history, {cu_seqlens ? batch.documents : batch.rows, max_order - 1});
    batch.history = view_of(*history);
  }
  return batch;
}

Tensor hash_kernel(const Tensor& input_ids, const Tensor& multipliers, const Tensor& primes,
                   const Tensor& offsets, const OptionalTensor& token_map, at::IntArrayRef orders,
                   int64_t vocab_size, int64_t pad_id, const OptionalTensor& cu_seqlens,
                   const OptionalTensor& mask, const OptionalTensor& history, bool pad_is_eos) {
  const HashProblem problem(input_ids, multipliers, primes, offsets, token_map, orders, vocab_size,
                            pad_id, cu_seqlens, mask, history, pad_is_eos);
  Tensor table_rows = at::empty(
      {input_ids.size(0), input_ids.size(1), primes.size(0), primes.size(1)}, primes.options());
  auto* const out = table_rows.mutable_data_ptr<int64_t>();
  if (!input_ids.is_cuda()) {
    problem.hash_on_cpu(out);
    return table_rows;
  }
  on_gpu(input_ids,
         [&](auto stream) { ngram::hash_cuda(problem.constants, problem.batch, out, stream); });
  return table_rows;
}

}  // namespace

HashProblem::HashProblem(const Tensor& input_ids, const Tensor& multipliers, const Tensor& primes,
                         const Tensor& offsets, const OptionalTensor& token_map,
                         at::IntArrayRef orders, int64_t vocab_size, int64_t pad_id,
                         const OptionalTensor& cu_seqlens, const OptionalTensor& mask,
                         const OptionalTensor& history, bool pad_is_eos)
    : constants(checked_layout(primes, orders, vocab_size, pad_id)),
      batch(checked_batch(input_ids, cu_seqlens, mask, history, constants.max_order)) {
  Tensor* kept = contiguous_constants_.data();
  const auto values = [&](const char* name, const Tensor& tensor, at::IntArrayRef shape) {
    *kept = contiguous_constant(name, tensor, shape, input_ids);
    return (kept++)->const_data_ptr<int64_t>();
  };
  constants.multipliers =
      values("multipliers", multipliers, {constants.layers, constants.max_order});
  constants.primes = values("primes", primes, primes.sizes());
  constants.offsets = values("offsets", offsets, primes.sizes());
  if (token_map) constants.token_map = values("token_map", *token_map, {vocab_size});
  constants.pad_is_eos = pad_is_eos;
}

void HashProblem::keep_only_layer(int64_t layer) {
  TORCH_CHECK_INDEX(layer >= 0 && layer < constants.layers, kHashOp,
                    ": expected a layer from 0 to ", constants.layers - 1, ", but got ", layer);
  constants.layers = 1;
  constants.multipliers += layer * constants.max_order;
  constants.primes += layer * constants.width();
  constants.offsets += layer * constants.width();
}

void HashProblem::hash_on_cpu(int64_t* table_rows) const {
  with_python_errors([&] { ngram::hash_cpu(constants, batch, table_rows, at::get_num_threads()); });
}

Tensor ngram_hash(const Tensor& input_ids, const Tensor& multipliers, const Tensor& primes,
                  const Tensor& offsets, const OptionalTensor& token_map, at::IntArrayRef orders,
                  int64_t vocab_size, int64_t pad_id, const OptionalTensor& cu_seqlens,
                  const OptionalTensor& mask, const OptionalTensor& history, bool pad_is_eos) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("hotops::ngram_hash", "")
                             .typed<decltype(ngram_hash)>();
  return op.call(input_ids, multipliers, primes, offsets, token_map, orders, vocab_size, pad_id,
                 cu_seqlens, mask, history, pad_is_eos);
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  library.def((std::string("ngram_hash(") + kHashSchema + ") -> Tensor").c_str(),
              {at::Tag::pt2_compliant_tag});
  library.impl("ngram_hash", c10::DispatchKey::CPU, TORCH_FN(hash_kernel));
  library.impl("ngram_hash", c10::DispatchKey::CUDA, TORCH_FN(hash_kernel));
  // Integers have no gradient, and the default autograd fallback would box every call.
  library.impl("ngram_hash", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace hotops::ops
