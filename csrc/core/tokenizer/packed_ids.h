#pragma once

#include <vector>

#include "core/tokenizer/buffer.h"
#include "core/tokenizer/vocabulary/vocabulary.h"

namespace hotops::tokenizer {

// The ids of a batch in one array. Those of text i are ids[offsets[i]] up to
// ids[offsets[i + 1]].
struct PackedIds {
  Buffer<TokenId> ids;
  std::vector<int64_t> offsets;
};

}  // namespace hotops::tokenizer
