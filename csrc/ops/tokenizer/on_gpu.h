// Runs the core's GPU tokenizer on tensors, with torch's allocators and the current stream.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/tokenizer/tokenizer.h"

namespace hotops::ops {

// The ids, and the offsets into them.
using PackedTensors = std::tuple<at::Tensor, at::Tensor>;

struct IdFormat {
  at::ScalarType dtype = at::kInt;
  std::optional<tokenizer::TokenId> end_id{};
};

// `text` is a vector of uint8 on a GPU, and `offsets` one of int64 on the same.
PackedTensors tokenize_on_gpu(const tokenizer::Tokenizer& engine, const at::Tensor& text,
                              const at::Tensor& offsets, const tokenizer::EncodeOptions& options,
                              int threads, const IdFormat& format = {});

// The same for texts in host memory, which `threads` threads copy to `device`.
PackedTensors upload_and_tokenize(const tokenizer::Tokenizer& engine,
                                  std::span<const tokenizer::Text> texts, at::Device device,
                                  const tokenizer::EncodeOptions& options, int threads);

}  // namespace hotops::ops
