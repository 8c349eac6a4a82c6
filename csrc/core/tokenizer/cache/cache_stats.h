#pragma once

#include <cstddef>

namespace hotops::tokenizer {

struct CacheStats {
  size_t words = 0;
  size_t misses = 0;
  size_t entries = 0;
  size_t bytes = 0;
  size_t scratches = 0;
};

}  // namespace hotops::tokenizer
