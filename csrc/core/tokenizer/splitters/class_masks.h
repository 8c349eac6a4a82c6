// The character classes of 64 bytes of UTF-8 as bit masks, which SIMD splitters work from.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>

#include <array>
#include <bit>
#include <cstring>
#include <string_view>

#include "core/common/simd.h"
#include "core/tokenizer/stages.h"
#include "core/tokenizer/unicode/unicode.h"

namespace hotops::tokenizer {

// Bit i describes the character that byte i is part of.
struct ClassMasks {
  uint64_t low;  // The two bits of its CharClass.
  uint64_t high;
  uint64_t wide;  // Not ASCII.
  uint64_t space;
  uint64_t apostrophe;

  uint64_t white() const { return low & high; }
};

// The bytes that come right after one in `mask`, given the previous block's mask.
inline uint64_t follows(uint64_t mask, uint64_t mask_before) {
  return mask << 1 | mask_before >> 63;
}

class ByteBlock {
 public:
  HOTOPS_AVX2 explicit ByteBlock(const char* bytes)
      : first_(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes))),
        second_(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes + 32))) {}

  HOTOPS_AVX2 uint64_t top_bits() const { return gather(first_, second_); }

  HOTOPS_AVX2 uint64_t equal_to(char value) const {
    const __m256i wanted = _mm256_set1_epi8(value);
    return gather(_mm256_cmpeq_epi8(first_, wanted), _mm256_cmpeq_epi8(second_, wanted));
  }

  // Bytes compare as signed numbers.
  HOTOPS_AVX2 uint64_t above(char value) const {
    const __m256i bound = _mm256_set1_epi8(value);
    return gather(_mm256_cmpgt_epi8(first_, bound), _mm256_cmpgt_epi8(second_, bound));
  }

  HOTOPS_AVX2 uint64_t between(char lowest, char highest) const {
    return above(static_cast<char>(lowest - 1)) & ~above(highest);
  }

 private:
  HOTOPS_AVX2 static uint64_t gather(__m256i first, __m256i second) {
    return static_cast<uint32_t>(_mm256_movemask_epi8(first)) |
           uint64_t{static_cast<uint32_t>(_mm256_movemask_epi8(second))} << 32;
  }

  __m256i first_;
  __m256i second_;
};

// Decodes a character of two to four bytes without a branch. Reads four.
HOTOPS_AVX2 inline char32_t read_wide_character(const char* bytes) {
  uint32_t word = 0;
  std::memcpy(&word, bytes, sizeof(word));
  word = __builtin_bswap32(word);
  const int length = std::countl_one(word);
  const uint32_t lead = word >> 24 & 0x7F >> length;
  const uint32_t tail = (word >> 4 & 0x3F000) | (word >> 2 & 0xFC0) | (word & 0x3F);
  return (lead << 18 | tail) >> (24 - 6 * length);
}

// Classifies the block at `base` of valid UTF-8. Bytes past the end read as newlines.
HOTOPS_AVX2 inline ClassMasks classify_block(std::string_view text, size_t base,
                                             const ClassMasks& before, CharClasses classes) {
  std::array<char, kBlockBytes + 3> padded;
  const char* bytes = text.data() + base;
  if (text.size() - base < padded.size()) {
    padded.fill('\n');
    std::memcpy(padded.data(), bytes, text.size() - base);
    bytes = padded.data();
  }

  const ByteBlock block(bytes);
  const uint64_t space = block.equal_to(' ');
  const uint64_t white = space | block.between('\t', '\r');
  ClassMasks masks{.low = white | block.between('a', 'z') | block.between('A', 'Z'),
                   .high = white | block.between('0', '9'),
                   .wide = block.top_bits(),
                   .space = space,
                   .apostrophe = block.equal_to('\'')};
  if (masks.wide == 0) return masks;

  const uint64_t continuations = ~block.above('\xBF');
  for (uint64_t leads = masks.wide ^ continuations; leads != 0; leads &= leads - 1) {
    const int bit = std::countr_zero(leads);
    const auto planes = static_cast<uint64_t>(classes[read_wide_character(bytes + bit)]);
    masks.low |= (planes & 1) << bit;
    masks.high |= (planes >> 1) << bit;
  }
  for (int step = 0; step < 3; ++step) {
    masks.low |= follows(masks.low, before.low) & continuations;
    masks.high |= follows(masks.high, before.high) & continuations;
  }
  return masks;
}

}  // namespace hotops::tokenizer
#endif
