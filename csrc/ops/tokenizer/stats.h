#pragma once

#include "core/tokenizer/tokenizer.h"

namespace hotops::ops {

// The entries of Python's cache_stats(), for one GPU or else for the CPU.
inline std::vector<std::pair<const char*, int64_t>> named_stats(const tokenizer::Tokenizer& engine,
                                                                std::optional<int64_t> gpu) {
  const auto [cache, texts, cpu_texts] =
      gpu ? engine.gpu_stats(static_cast<int>(*gpu)) : tokenizer::gpu::Stats{engine.cache_stats()};
  std::vector<std::pair<const char*, int64_t>> stats{{"words", cache.words},
                                                     {"misses", cache.misses},
                                                     {"entries", cache.entries},
                                                     {"bytes", cache.bytes},
                                                     {"scratches", cache.scratches}};
  if (gpu) stats.insert(stats.end(), {{"texts", texts}, {"cpu_texts", cpu_texts}});
  return stats;
}

}  // namespace hotops::ops
