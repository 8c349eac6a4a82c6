#include "core/tokenizer/unicode/utf8.h"

#include <algorithm>
#include <array>

namespace hotops::tokenizer {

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
      const Utf8Sequence sequence = first_sequence(bytes.substr(position));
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
