#include "core/tokenizer/text/text.h"

#include <array>
#include <cstring>
#include <sstream>
#include <stdexcept>

#include "core/common/simd.h"
#include "core/tokenizer/unicode/utf8.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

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

// Writes codes[begin:] as UTF-8. Errors give the position in `codes`.
template <class Code>
char* write_each(std::span<const Code> codes, size_t begin, char* out) {
  for (size_t i = begin; i < codes.size(); ++i) {
    const char32_t code = codes[i];
    if (code >= 0xD800 && code <= 0xDFFF) refuse("invalid text: surrogate U+", code, i);
    if (code > 0x10FFFF) refuse("invalid text: code point U+", code, i);
    out = write_utf8(code, out);
  }
  return out;
}

constexpr size_t kStride = 16;

#ifdef __x86_64__
// Shuffle masks that compact four characters, each in a 4-byte lane, into contiguous UTF-8. Bit i
// of the index says that character i has a second byte, and bit i + 4 that it has a third.
constexpr auto kPackings = [] {
  std::array<std::array<uint8_t, 16>, 256> packings{};
  for (int index = 0; index < 256; ++index) {
    for (int i = 0, out = 0; i < 4; ++i) {
      const int length = 1 + (index >> i & 1) + (index >> (i + 4) & 1);
      for (int byte = 0; byte < length; ++byte) packings[index][out++] = 4 * i + byte;
    }
  }
  return packings;
}();

using Lanes [[gnu::vector_size(32)]] = int32_t;

// Converts eight code points below U+10000. It is branchless because the lengths of characters are
// unpredictable in most scripts.
HOTOPS_AVX2 char* write_eight(Lanes codes, char* out) {
  const Lanes has_second = codes > 0x7F;
  const Lanes has_third = codes > 0x7FF;
  const Lanes two = 0x80C0 | codes >> 6 | (codes & 0x3F) << 8;
  const Lanes three = 0x8080E0 | codes >> 12 | (codes << 2 & 0x3F00) | (codes & 0x3F) << 16;
  const auto bytes = reinterpret_cast<__m256i>(has_third ? three : has_second ? two : codes);
  uint32_t seconds = _mm256_movemask_ps(reinterpret_cast<__m256>(has_second));
  uint32_t thirds = _mm256_movemask_ps(reinterpret_cast<__m256>(has_third));
  for (const __m128i four : {_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)}) {
    const uint32_t index = (seconds & 15) | (thirds & 15) << 4;
    const __m128i packing = _mm_loadu_si128(reinterpret_cast<const __m128i*>(&kPackings[index]));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out), _mm_shuffle_epi8(four, packing));
    out += 4 + __builtin_popcount(index);
    seconds >>= 4;
    thirds >>= 4;
  }
  return out;
}

template <class Code>
HOTOPS_AVX2 Lanes load_eight(const Code* codes) {
  const auto* source = reinterpret_cast<const __m128i*>(codes);
  return reinterpret_cast<Lanes>(sizeof(Code) == 1 ? _mm256_cvtepu8_epi32(_mm_loadl_epi64(source))
                                 : sizeof(Code) == 2
                                     ? _mm256_cvtepu16_epi32(_mm_loadu_si128(source))
                                     : _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes)));
}

HOTOPS_AVX2 bool any(Lanes lanes) {
  return _mm256_testz_si256(reinterpret_cast<__m256i>(lanes), reinterpret_cast<__m256i>(lanes)) ==
         0;
}

template <class Code>
HOTOPS_AVX2 char* write_with_avx2(std::span<const Code> codes, char* out) {
  size_t begin = 0;
  for (; begin + kStride <= codes.size(); begin += kStride) {
    const Lanes first = load_eight(&codes[begin]);
    const Lanes second = load_eight(&codes[begin + 8]);
    if (!any((first | second) & ~0x7F)) {
      // The local copy can't alias `out`, so this loop becomes a few vector instructions.
      std::array<Code, kStride> run;
      std::memcpy(run.data(), &codes[begin], sizeof(run));
      for (const Code code : run) *out++ = static_cast<char>(code);
    } else if (any((first | second) >> 16 | (first >> 11 == 0x1B) | (second >> 11 == 0x1B))) {
      out = write_each(codes.first(begin + kStride), begin, out);  // Four bytes, or a surrogate.
    } else {
      out = write_eight(second, write_eight(first, out));
    }
  }
  return write_each(codes, begin, out);
}
#endif

template <class Code>
char* write(std::span<const Code> codes, char* out) {
#ifdef __x86_64__
  if (use_avx2()) return write_with_avx2(codes, out);
#endif
  return write_each(codes, 0, out);
}

template <class Code>
std::string_view convert(std::span<const Code> codes, Buffer<char>& storage) {
  storage.clear();
  const size_t max_bytes = codes.size() * std::min<size_t>(sizeof(Code) + 1, 4);
  storage.commit(write(codes, storage.make_room(max_bytes + kStride)));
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
