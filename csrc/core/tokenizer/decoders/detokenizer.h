#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/tokenizer/decoders/decoders.h"
#include "core/tokenizer/format.h"
#include "core/tokenizer/vocabulary/vocabulary.h"

namespace hotops::tokenizer {

// The vocabularies and decoders: all that is needed to look tokens up and turn ids into text.
struct Detokenizer {
  std::shared_ptr<const Vocabulary> model_tokens;
  Vocabulary added_tokens;
  Vocabulary normalized_tokens;  // The normalized text of added tokens, where it differs.
  Vocabulary special_tokens;
  std::vector<Decoder> decoders;
  Format format = Format::kVersion1;
  bool is_byte_level = false;  // Format 2.0's model.byte_level.

  // The highest id plus one.
  TokenId size() const;
  std::optional<TokenId> id_of(std::string_view token) const;
  std::optional<std::string_view> token_of(int64_t id) const;

  // Skips ids that have no token, such as the padding rows of an output layer. Throws for a
  // negative id.
  std::string decode(std::span<const int64_t> ids, bool skip_special_tokens) const;

 private:
  // An added token that the model lacks is spelled first, so that it decodes to its own text.
  std::string byte_level_spelling(int64_t id) const;
};

}  // namespace hotops::tokenizer
