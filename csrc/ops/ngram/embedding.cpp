// One layer's hash and gather, and the table's gradient.
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/index_select.h>

#include "core/ngram/lookup.h"
#include "ops/common/device.h"
#include "ops/common/routing.h"
#include "ops/ngram/hash.h"
#include "ops/optim/merge.h"
#include "ops/optim/table_rows.h"

namespace hotops::ops {
namespace {

using at::Tensor;

constexpr const char* kEmbeddingOp = "ngram_embedding";

void check_table(const Tensor& table) {
  TORCH_CHECK(table.dim() == 2 && table.is_floating_point(), kEmbeddingOp,
              ": expected a floating-point table of shape [rows, head_dim], but got ",
              table.scalar_type(), " ", table.sym_sizes());
}

// Returns the embeddings and, if they are to be kept, their rows as a vector.
std::tuple<Tensor, Tensor> lookup_kernel(const Tensor& any_table, int64_t layer, bool keep_rows,
                                         const Tensor& input_ids, const Tensor& multipliers,
                                         const Tensor& primes, const Tensor& offsets,
                                         const OptionalTensor& token_map, at::IntArrayRef orders,
                                         int64_t vocab_size, int64_t pad_id,
                                         const OptionalTensor& cu_seqlens,
                                         const OptionalTensor& mask, const OptionalTensor& history,
                                         bool pad_is_eos) {
  check_table(any_table);
  check_kernel_dtype(kEmbeddingOp, "table", any_table.scalar_type());
  const Tensor table = any_table.contiguous();
  TORCH_CHECK(table.device() == input_ids.device() || (input_ids.is_cuda() && table.is_pinned()),
              kEmbeddingOp, ": expected the table on the ids' device, ", input_ids.device(),
              ", or contiguous in pinned memory, but it is on ", table.device());
  HashProblem problem(input_ids, multipliers, primes, offsets, token_map, orders, vocab_size,
                      pad_id, cu_seqlens, mask, history, pad_is_eos);
  problem.keep_only_layer(layer);

  TORCH_CHECK_VALUE(input_ids.numel() <= INT64_MAX / primes.size(1), kEmbeddingOp,
                    ": expected fewer than 2^63 lookups, but got ids of shape ", input_ids.sizes());
  const int64_t lookups = input_ids.numel() * primes.size(1);
  const Tensor rows =
      keep_rows || !input_ids.is_cuda() ? empty_on(input_ids, {lookups}, at::kLong) : Tensor();
  const Tensor output =
      empty_on(input_ids, {input_ids.size(0), input_ids.size(1), primes.size(1) * table.size(1)},
               table.scalar_type());
  if (!input_ids.is_cuda()) {
    problem.hash_on_cpu(rows.mutable_data_ptr<int64_t>());
    Tensor matrix = output.view({lookups, table.size(1)});
    check_table_rows(kEmbeddingOp, rows, table.size(0));
    at::index_select_out(matrix, table, 0, rows);
    return {output, keep_rows ? rows : Tensor()};
  }
  const ngram::Lookup lookup{table.const_data_ptr(), table.size(0),
                             table.size(1) * table.element_size(), output.mutable_data_ptr(),
                             keep_rows ? rows.mutable_data_ptr<int64_t>() : nullptr};
  on_gpu(input_ids, [&](auto stream) {
    ngram::lookup_cuda(problem.constants, problem.batch, lookup, stream);
  });
  return {output, rows};
}

using Lookup = std::function<std::tuple<Tensor, Tensor>(bool keep_rows)>;

struct Embedding : torch::autograd::Function<Embedding> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& table, bool sparse,
                        const Lookup& lookup) {
    auto [output, rows] = lookup(/*keep_rows=*/true);
    context->save_for_backward({rows});
    context->saved_data["sparse"] = sparse;
    context->saved_data["table_rows"] = table.sym_size(0);
    context->saved_data["head_dim"] = table.sym_size(1);
    context->saved_data["device"] = table.device();
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    auto& data = context->saved_data;
    const c10::SymInt table_rows = data["table_rows"].toSymInt();
    const c10::SymInt head_dim = data["head_dim"].toSymInt();
    const at::Device device = data["device"].toDevice();
    const bool sparse = data["sparse"].toBool();
    const Tensor rows = context->get_saved_variables()[0].to(device);
    // Copy the values for a sparse gradient, which keeps them: GradScaler unscales them in place.
    const Tensor values = gradients[0]
                              .reshape_symint({rows.sym_size(0), head_dim})
                              .to(device, gradients[0].scalar_type(), false, sparse);
    if (sparse) {
      return {at::_sparse_coo_tensor_unsafe_symint(rows.unsqueeze(0), values.contiguous(),
                                                   {table_rows, head_dim},
                                                   values.options().layout(at::kSparse)),
              {},
              {}};
    }
    if (needs_aten_backward(gradients[0])) {
      return {at::embedding_dense_backward_symint(values, rows, table_rows, -1, false), {}, {}};
    }
    return {dense_table_gradient(rows, values, table_rows), {}, {}};
  }
};

Tensor ngram_embedding(const Tensor& table, int64_t layer, bool sparse, const Tensor& input_ids,
                       const Tensor& multipliers, const Tensor& primes, const Tensor& offsets,
                       const OptionalTensor& token_map, at::IntArrayRef orders, int64_t vocab_size,
                       int64_t pad_id, const OptionalTensor& cu_seqlens, const OptionalTensor& mask,
                       const OptionalTensor& history, bool pad_is_eos) {
  check_table(table);
  if (!kernels_cover({table})) {
    const Tensor rows = ngram_hash(input_ids, multipliers, primes, offsets, token_map, orders,
                                   vocab_size, pad_id, cu_seqlens, mask, history, pad_is_eos);
    TORCH_CHECK_INDEX(layer >= 0, kEmbeddingOp, ": expected a layer of 0 or more, but got ", layer);
    check_same_device(kEmbeddingOp, "table", table, input_ids);
    return at::embedding(table, rows.select(2, layer), -1, false, sparse).flatten(2);
  }
  const auto lookup = [&](bool keep_rows) {
    return call_helper<lookup_kernel>("hotops::_ngram_lookup", table, layer, keep_rows, input_ids,
                                      multipliers, primes, offsets, token_map, orders, vocab_size,
                                      pad_id, cu_seqlens, mask, history, pad_is_eos);
  };
  return needs_gradient({table}) ? Embedding::apply(table, sparse, Lookup(lookup))
                                 : std::get<0>(lookup(/*keep_rows=*/false));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  const std::string hash = kHashSchema;
  define_public<ngram_embedding>(library, "_ngram_embedding",
                                 "(Tensor table, int layer, bool sparse, " + hash + ") -> Tensor");
  define_helper<lookup_kernel>(
      library, "_ngram_lookup",
      "(Tensor table, int layer, bool keep_rows, " + hash + ") -> (Tensor, Tensor)");
}

}  // namespace hotops::ops
