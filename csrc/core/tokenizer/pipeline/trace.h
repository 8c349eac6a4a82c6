#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/tokenizer/vocabulary/vocabulary.h"

namespace hotops::tokenizer {

// A text's tokens before post-processing, with each token's offsets and the index of its word.
struct Trace {
  std::vector<TokenId> ids;
  std::vector<std::string> tokens;
  std::vector<std::pair<size_t, size_t>> offsets;  // In characters.
  std::vector<size_t> words;
};

}  // namespace hotops::tokenizer
