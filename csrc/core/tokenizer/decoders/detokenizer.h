#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/tokenizer/decoders/decoders.h"
#include "core/tokenizer/vocabulary/vocabulary.h"

namespace hotops::tokenizer {

// The vocabularies and decoders: all that is needed to look tokens up and turn ids into text.
struct Detokenizer {
  std::shared_ptr<const Vocabulary> model_tokens;
  Vocabulary added_tokens;
  Vocabulary normalized_tokens;  // The normalized text of added tokens, where it differs.
  Vocabulary special_tokens;
  std::vector<Decoder> decoders;
  // Whether added tokens get their ByteLevel spelling first, so that they decode to their own text.
  bool spells_added_tokens = false;

  // The highest id plus one.
  TokenId size() const;
  std::optional<TokenId> id_of(std::string_view token) const;
  std::optional<std::string_view> token_of(int64_t id) const;

  // Skips ids that have no token, such as the padding rows of an output layer. Throws for a
  // negative id.
  std::string decode(std::span<const int64_t> ids, bool skip_special_tokens) const;
};

}  // namespace hotops::tokenizer
