#include "core/tokenizer/decoders/detokenizer.h"

#include <algorithm>
#include <stdexcept>

#include "core/tokenizer/text/byte_level.h"

namespace hotops::tokenizer {

TokenId Detokenizer::size() const { return std::max(model_tokens->size(), added_tokens.size()); }

std::optional<TokenId> Detokenizer::id_of(std::string_view token) const {
  const std::optional<TokenId> id = added_tokens.id_of(token);
  return id ? id : model_tokens->id_of(token);
}

std::optional<std::string_view> Detokenizer::token_of(int64_t id) const {
  if (const auto token = normalized_tokens.token_of(id)) return token;
  if (const auto token = added_tokens.token_of(id)) return token;
  return model_tokens->token_of(id);
}

std::string Detokenizer::byte_level_spelling(int64_t id) const {
  if (const auto token = model_tokens->token_of(id)) return std::string(*token);
  std::string spelling;
  for (const char byte : token_of(id).value_or("")) spelling += byte_level_char(byte);
  return spelling;
}

std::string Detokenizer::decode(std::span<const int64_t> ids, bool skip_special_tokens) const {
  std::vector<std::string> tokens;
  tokens.reserve(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] < 0) {
      throw std::invalid_argument("expected ids of 0 or more, but got " + std::to_string(ids[i]) +
                                  " at position " + std::to_string(i));
    }
    const std::optional<std::string_view> token = token_of(ids[i]);
    if (!token) continue;
    // `tokenizers` 0.23 goes by the token's text, which a normalizer may have changed.
    if (skip_special_tokens &&
        (format == Format::kVersion1 ? special_tokens.id_of(*token).has_value()
                                     : special_tokens.token_of(ids[i]).has_value())) {
      continue;
    }
    tokens.push_back(is_byte_level ? byte_level_spelling(ids[i]) : std::string(*token));
  }
  for (const Decoder& decoder : decoders) decoder(tokens);
  std::string text;
  for (const std::string& token : tokens) text += token;
  return text;
}

}  // namespace hotops::tokenizer
