#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/tokenizer/decoders/decoders.h"
#include "core/tokenizer/vocabulary/vocabulary.h"

namespace hotops::tokenizer {

// The half of a tokenizer that knows its tokens, and turns ids into text.
struct Detokenizer {
  std::shared_ptr<const Vocabulary> model_tokens;
  Vocabulary added_tokens;
  Vocabulary normalized_tokens;  // How the added tokens that are normalized decode.
  Vocabulary special_tokens;
  std::vector<Decoder> decoders;

  // The highest id plus one.
  TokenId size() const;
  std::optional<TokenId> id_of(std::string_view token) const;
  std::optional<std::string_view> token_of(int64_t id) const;

  // Skips ids that have no token, such as a padded output layer's. Throws for a negative one.
  std::string decode(std::span<const int64_t> ids, bool skip_special_tokens) const;
};

}  // namespace hotops::tokenizer
