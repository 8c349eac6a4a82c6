#pragma once

#include <algorithm>
#include <array>

#include "core/tokenizer/vocabulary/vocabulary.h"

namespace hotops::tokenizer {

// The byte-fallback tokens <0x00> to <0xFF>, used for characters that aren't in the vocabulary.
class ByteFallback {
 public:
  ByteFallback(const Vocabulary& vocabulary, bool enabled) {
    constexpr std::string_view kDigits = "0123456789ABCDEF";
    for (int byte = 0; byte < 256; ++byte) {
      const std::string token{'<', '0', 'x', kDigits[byte / 16], kDigits[byte % 16], '>'};
      ids_[byte] = enabled ? vocabulary.id_of(token).value_or(kNoToken) : kNoToken;
    }
  }

  TokenId operator[](char byte) const { return ids_[static_cast<uint8_t>(byte)]; }

  bool covers(std::string_view text) const {
    return std::none_of(text.begin(), text.end(), [&](char byte) { return (*this)[byte] < 0; });
  }

 private:
  std::array<TokenId, 256> ids_{};
};

}  // namespace hotops::tokenizer
