#include "core/tokenizer/text/byte_level.h"

#include <array>

#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {
namespace {

// Printable Latin-1 maps to itself. The 68 other bytes map, in order, to U+0100 and up.
constexpr auto kCharacterOfByte = [] {
  std::array<char32_t, 256> characters{};
  char32_t next = 0x100;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    characters[byte] = printable ? byte : next++;
  }
  return characters;
}();

constexpr auto kByteOfCharacter = [] {
  std::array<int16_t, 0x100 + 68> bytes{};
  bytes.fill(-1);
  for (int16_t byte = 0; byte < 256; ++byte) bytes[kCharacterOfByte[byte]] = byte;
  return bytes;
}();

}  // namespace

std::string byte_level_char(uint8_t byte) { return to_utf8({&kCharacterOfByte[byte], 1}); }

std::optional<std::string> byte_level_to_bytes(std::string_view token) {
  std::string bytes;
  for (size_t position = 0; position < token.size();) {
    const char32_t code = read_utf8(token, position);
    if (code >= kByteOfCharacter.size() || kByteOfCharacter[code] < 0) return std::nullopt;
    bytes.push_back(static_cast<char>(kByteOfCharacter[code]));
  }
  return bytes;
}

}  // namespace hotops::tokenizer
