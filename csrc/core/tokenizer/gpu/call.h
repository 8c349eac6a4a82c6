// The arguments and statistics of Tokenizer::encode_on_gpu.
#pragma once

#include <optional>

#include "core/common/function_ref.h"
#include "core/tokenizer/cache/cache_stats.h"
#include "core/tokenizer/gpu/device.h"
#include "core/tokenizer/vocabulary/vocabulary.h"

namespace hotops::tokenizer::gpu {

// In the GPU's memory. Text i is the UTF-8 in bytes[offsets[i]] up to bytes[offsets[i + 1]].
struct Input {
  std::span<const char> bytes;
  std::span<const int64_t> offsets;
  int threads = 1;  // For the texts that are left to the CPU.
  // How much text is looked up at once, at most 256 MiB. Scratch takes about 8 times as much.
  int64_t slab_bytes = 64 << 20;
};

// In the GPU's memory.
struct Output {
  int64_t* offsets;  // As many as the input has.
  FunctionRef<void*(int64_t count)> allocate_ids;
  int id_bytes = sizeof(TokenId);   // Or 1 or 2, if all ids fit.
  std::optional<TokenId> end_id{};  // Goes after each text's ids, before any padding.
};

struct Stats {
  CacheStats cache;
  size_t texts = 0;
  size_t cpu_texts = 0;  // Those of `texts` that were left to the CPU.
};

}  // namespace hotops::tokenizer::gpu
