#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "core/common/portability.h"

namespace hotops::tokenizer {

inline constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

HOTOPS_HOST_DEVICE bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

template <size_t kBytes>
bool is_ascii_run(const char* bytes) {
  static_assert(kBytes % sizeof(uint64_t) == 0);
  uint64_t any = 0;
  for (size_t i = 0; i < kBytes; i += sizeof(uint64_t)) {
    uint64_t eight = 0;
    std::memcpy(&eight, bytes + i, sizeof(eight));
    any |= eight;
  }
  return (any & 0x8080808080808080) == 0;
}

HOTOPS_HOST_DEVICE int leading_ones(uint8_t byte) {
#ifdef __CUDA_ARCH__
  return __clz(~(uint32_t{byte} << 24));
#else
  return std::countl_one(byte);
#endif
}

HOTOPS_HOST_DEVICE size_t utf8_length(char lead) {
  return static_cast<uint8_t>(lead) < 0x80 ? 1 : leading_ones(static_cast<uint8_t>(lead));
}

// Where the character that holds the byte at `position` starts.
HOTOPS_HOST_DEVICE size_t character_start(std::string_view text, size_t position) {
  while (is_continuation(text[position])) --position;
  return position;
}

// Reads the character at `position` of valid UTF-8, and steps past it.
HOTOPS_HOST_DEVICE char32_t read_utf8(std::string_view text, size_t& position) {
  const auto lead = static_cast<uint8_t>(text[position++]);
  if (lead < 0x80) return lead;
  const int length = leading_ones(lead);
  char32_t code = lead & (0x7F >> length);
  for (int i = 1; i < length; ++i) code = code << 6 | (text[position++] & 0x3F);
  return code;
}

HOTOPS_HOST_DEVICE char32_t character_at(std::string_view text, size_t position) {
  return read_utf8(text, position);
}

// The character that holds the byte at `position`.
HOTOPS_HOST_DEVICE char32_t character_around(std::string_view text, size_t position) {
  return character_at(text, character_start(text, position));
}

// Writes up to four bytes, and returns their end.
inline char* write_utf8(char32_t code, char* out) {
  const auto put = [&](char32_t byte) { *out++ = static_cast<char>(byte); };
  if (code < 0x80) {
    put(code);
    return out;
  }
  if (code < 0x800) {
    put(0xC0 | code >> 6);
  } else if (code < 0x10000) {
    put(0xE0 | code >> 12);
    put(0x80 | (code >> 6 & 0x3F));
  } else {
    put(0xF0 | code >> 18);
    put(0x80 | (code >> 12 & 0x3F));
    put(0x80 | (code >> 6 & 0x3F));
  }
  put(0x80 | (code & 0x3F));
  return out;
}

std::string to_utf8(std::u32string_view codes);

struct Utf8Sequence {
  size_t length;
  bool valid;
};

// The character that `bytes` starts with, or as much of one as is there.
HOTOPS_HOST_DEVICE Utf8Sequence first_sequence(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {1, true};
  if (lead < 0xC2 || lead > 0xF4) return {1, false};
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  uint8_t lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  const size_t length = leading_ones(lead);
  for (size_t i = 1; i < length; ++i) {
    if (i == bytes.size()) return {i, false};
    const auto byte = static_cast<uint8_t>(bytes[i]);
    if (byte < lowest || byte > highest) return {i, false};
    lowest = 0x80;
    highest = 0xBF;
  }
  return {length, true};
}

// The length of the longest prefix that is valid UTF-8.
size_t valid_utf8_prefix(std::string_view bytes);

// Puts one U+FFFD for each maximal invalid sequence, as Unicode recommends and Python and Rust do.
std::string replace_invalid_utf8(std::string bytes);

}  // namespace hotops::tokenizer
