#include "core/tokenizer/unicode/utf8.h"

#include <algorithm>
#include <array>

namespace hotops::tokenizer {
namespace {

struct Sequence {
  size_t length;
  bool valid;
};

// The character that `bytes` starts with, or as much of one as is there.
Sequence first_sequence(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {1, true};
  if (lead < 0xC2 || lead > 0xF4) return {1, false};
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  uint8_t lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  const size_t length = std::countl_one(lead);
  for (size_t i = 1; i < length; ++i) {
    if (i == bytes.size()) return {i, false};
    const auto byte = static_cast<uint8_t>(bytes[i]);
    if (byte < lowest || byte > highest) return {i, false};
    lowest = 0x80;
    highest = 0xBF;
  }
  return {length, true};
}

}  // namespace

std::string to_utf8(std::u32string_view codes) {
  std::string text;
  std::array<char, 4> bytes{};
  for (const char32_t code : codes) text.append(bytes.data(), write_utf8(code, bytes.data()));
  return text;
}

size_t valid_utf8_prefix(std::string_view bytes) {
  constexpr size_t kStride = 32;
  size_t position = 0;
  while (position < bytes.size()) {
    while (position + kStride <= bytes.size() && is_ascii_run<kStride>(&bytes[position])) {
      position += kStride;
    }
    const size_t stop = std::min(position + kStride, bytes.size());
    while (position < stop) {
      const Sequence sequence = first_sequence(bytes.substr(position));
      if (!sequence.valid) return position;
      position += sequence.length;
    }
  }
  return position;
}

std::string replace_invalid_utf8(std::string bytes) {
  size_t valid = valid_utf8_prefix(bytes);
  if (valid == bytes.size()) return bytes;
  std::string text;
  std::string_view rest = bytes;
  for (; valid < rest.size(); valid = valid_utf8_prefix(rest)) {
    text.append(rest.substr(0, valid)).append(kReplacementCharacter);
    rest.remove_prefix(valid + first_sequence(rest.substr(valid)).length);
  }
  return text.append(rest);
}

}  // namespace hotops::tokenizer
