#pragma once

#include "core/ngram/hash.h"
#include "ops/common/buffers.h"

namespace hotops::ops {

// torch.ops.hotops.ngram_hash, through the dispatcher.
at::Tensor ngram_hash(const at::Tensor& input_ids, const at::Tensor& multipliers,
                      const at::Tensor& primes, const at::Tensor& offsets,
                      const OptionalTensor& token_map, at::IntArrayRef orders, int64_t vocab_size,
                      int64_t pad_id, const OptionalTensor& cu_seqlens, const OptionalTensor& mask,
                      const OptionalTensor& history, bool pad_is_eos);

inline constexpr const char* kHashSchema =
    "Tensor input_ids, Tensor multipliers, Tensor primes, Tensor offsets, Tensor? token_map, "
    "int[] orders, int vocab_size, int pad_id, Tensor? cu_seqlens=None, Tensor? mask=None, "
    "Tensor? history=None, bool pad_is_eos=False";

// ngram_hash's arguments, checked, in the form that the kernels read.
class HashProblem {
 public:
  HashProblem(const at::Tensor& input_ids, const at::Tensor& multipliers, const at::Tensor& primes,
              const at::Tensor& offsets, const OptionalTensor& token_map, at::IntArrayRef orders,
              int64_t vocab_size, int64_t pad_id, const OptionalTensor& cu_seqlens,
              const OptionalTensor& mask, const OptionalTensor& history, bool pad_is_eos);

  void keep_only_layer(int64_t layer);
  void hash_on_cpu(int64_t* table_rows) const;

  ngram::HashConstants constants;
  ngram::TokenBatch batch;

 private:
  std::array<at::Tensor, 4> contiguous_constants_;
};

}  // namespace hotops::ops
