#include "core/tokenizer/detokenizer.h"

#include <stdexcept>

namespace hotops::tokenizer {

std::string Detokenizer::decode(std::span<const int64_t> ids, bool skip_special_tokens) const {
  std::vector<std::string> tokens;
  tokens.reserve(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] < 0) {
      throw std::invalid_argument("expected ids of 0 or more, but got " + std::to_string(ids[i]) +
                                  " at position " + std::to_string(i));
    }
    const std::optional<std::string_view> token = vocabulary.token_of(ids[i]);
    if (token && !(skip_special_tokens && vocabulary.is_special(static_cast<TokenId>(ids[i])))) {
      tokens.emplace_back(*token);
    }
  }
  for (const Decoder& decoder : decoders) decoder(tokens);
  std::string text;
  for (const std::string& token : tokens) text += token;
  return text;
}

}  // namespace hotops::tokenizer
