#include "core/tokenizer/text.h"

#include <array>
#include <cstring>
#include <sstream>
#include <stdexcept>

#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {
namespace {

[[noreturn]] void refuse(const char* what, uint32_t value, size_t position) {
  std::ostringstream message;
  message << what << std::hex << std::uppercase << value << " at position " << std::dec << position;
  throw std::invalid_argument(message.str());
}

std::string_view convert(std::string_view bytes, Buffer<char>& /*storage*/) {
  const size_t valid = valid_utf8_prefix(bytes);
  if (valid < bytes.size()) {
    refuse("invalid UTF-8: byte 0x", static_cast<uint8_t>(bytes[valid]), valid);
  }
  return bytes;
}

// Most alphabets mix one-byte and two-byte characters unpredictably, so this has no branch.
char* write_below_0x800(char32_t code, char* out) {
  const uint32_t is_wide = code >= 0x80;
  out[0] = static_cast<char>(code ^ ((code ^ (0xC0 | code >> 6)) & -is_wide));
  out[1] = static_cast<char>(0x80 | (code & 0x3F));
  return out + 1 + is_wide;
}

template <class Code>
std::string_view convert(std::span<const Code> codes, Buffer<char>& storage) {
  constexpr size_t kStride = 16;
  storage.clear();
  char* out = storage.make_room(codes.size() * std::min<size_t>(sizeof(Code) + 1, 4));
  for (size_t begin = 0; begin < codes.size(); begin += kStride) {
    const size_t end = std::min(begin + kStride, codes.size());
    if (end - begin == kStride) {
      // The local copy can't alias `out`, so these loops become a few vector instructions.
      std::array<Code, kStride> run;
      std::memcpy(run.data(), &codes[begin], sizeof(run));
      Code any = 0;
      for (const Code code : run) any |= code;
      if (any < 0x80) {
        for (const Code code : run) *out++ = static_cast<char>(code);
        continue;
      }
    }
    for (size_t i = begin; i < end; ++i) {
      const char32_t code = codes[i];
      if (code < 0x800) {
        out = write_below_0x800(code, out);
        continue;
      }
      if (code >= 0xD800 && code <= 0xDFFF) refuse("invalid text: surrogate U+", code, i);
      if (code > 0x10FFFF) refuse("invalid text: code point U+", code, i);
      out = write_utf8(code, out);
    }
  }
  storage.commit(out);
  return {storage.data(), storage.size()};
}

}  // namespace

size_t length(const Text& text) {
  return std::visit([](const auto& items) { return items.size(); }, text);
}

std::string_view checked_utf8(const Text& text, Buffer<char>& storage) {
  return std::visit([&](const auto& items) { return convert(items, storage); }, text);
}

}  // namespace hotops::tokenizer
