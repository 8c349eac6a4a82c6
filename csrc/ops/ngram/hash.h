#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace hotops::ops {

// torch.ops.hotops.ngram_hash, through the dispatcher.
at::Tensor ngram_hash(const at::Tensor& input_ids, const at::Tensor& multipliers,
                      const at::Tensor& primes, const at::Tensor& offsets,
                      const std::optional<at::Tensor>& token_map, at::IntArrayRef orders,
                      int64_t vocab_size, int64_t pad_id,
                      const std::optional<at::Tensor>& cu_seqlens,
                      const std::optional<at::Tensor>& mask,
                      const std::optional<at::Tensor>& history);

}  // namespace hotops::ops
