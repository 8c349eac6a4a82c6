#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/tokenizer/decoders.h"
#include "core/tokenizer/vocabulary.h"

namespace hotops::tokenizer {

// The half of a tokenizer that turns ids into text.
struct Detokenizer {
  Vocabulary vocabulary;
  std::vector<Decoder> decoders;

  // Skips ids that have no token, such as a padded output layer's. Throws for a negative one.
  std::string decode(std::span<const int64_t> ids, bool skip_special_tokens) const;
};

}  // namespace hotops::tokenizer
