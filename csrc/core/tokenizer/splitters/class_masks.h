// The character classes of 64 bytes of UTF-8 as bit masks, which SIMD splitters work from.
#pragma once

#include <array>
#include <bit>
#include <cstring>
#include <string_view>

#include "core/common/simd.h"
#include "core/tokenizer/splitters/splitter.h"
#include "core/tokenizer/unicode/unicode.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace hotops::tokenizer {

// Bit i of each mask describes the character that byte i belongs to.
struct ClassMasks {
  uint64_t upper, lower, mark, number, white, symbol, han;  // As in CharClass.
  uint64_t non_ascii;
  uint64_t continuation;
  uint64_t space, newline, apostrophe, slash;

  uint64_t letter() const { return upper | lower; }
};

// The bytes that come `distance` after one in `mask`, given the previous block's mask.
inline uint64_t follows(uint64_t mask, uint64_t mask_before, size_t distance = 1) {
  return mask << distance | mask_before >> (kBlockBytes - distance);
}

// The bytes that come right before one in `mask`, given the next block's mask.
inline uint64_t precedes(uint64_t mask, uint64_t mask_after) {
  return mask >> 1 | mask_after << 63;
}

// The bits of the block at `base` that lie inside `text`.
inline uint64_t inside(std::string_view text, size_t base) {
  return text.size() - base < kBlockBytes ? (uint64_t{1} << (text.size() - base)) - 1
                                          : ~uint64_t{0};
}

// Makes a block and the three bytes after it readable at any position, by padding with newlines.
class PaddedText {
 public:
  explicit PaddedText(std::string_view text) : text_(text) {}

  const char* block_at(size_t base) {
    if (base + padded_.size() <= text_.size()) [[likely]]
      return text_.data() + base;
    padded_.fill('\n');
    if (base < text_.size()) std::memcpy(padded_.data(), text_.data() + base, text_.size() - base);
    return padded_.data();
  }

 private:
  std::string_view text_;
  std::array<char, kBlockBytes + 3> padded_;
};

#ifdef __x86_64__
class ByteBlock {
 public:
  HOTOPS_AVX2 explicit ByteBlock(const char* bytes)
      : first_(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes))),
        second_(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes + 32))) {}

  HOTOPS_AVX2 uint64_t with_bit(uint8_t bit) const {
    const int shift = std::countl_zero(bit);
    return gather(_mm256_slli_epi16(first_, shift), _mm256_slli_epi16(second_, shift));
  }

  HOTOPS_AVX2 uint64_t equal_to(char value) const {
    const __m256i wanted = _mm256_set1_epi8(value);
    return gather(_mm256_cmpeq_epi8(first_, wanted), _mm256_cmpeq_epi8(second_, wanted));
  }

  HOTOPS_AVX2 uint64_t between(uint8_t lowest, uint8_t highest) const {
    // Moves the range to the top of the signed bytes, where one comparison finds it.
    const __m256i shift = _mm256_set1_epi8(static_cast<char>(127 - highest));
    const __m256i bound = _mm256_set1_epi8(static_cast<char>(126 - (highest - lowest)));
    return gather(_mm256_cmpgt_epi8(_mm256_add_epi8(first_, shift), bound),
                  _mm256_cmpgt_epi8(_mm256_add_epi8(second_, shift), bound));
  }

 private:
  HOTOPS_AVX2 static uint64_t gather(__m256i first, __m256i second) {
    return static_cast<uint32_t>(_mm256_movemask_epi8(first)) |
           uint64_t{static_cast<uint32_t>(_mm256_movemask_epi8(second))} << 32;
  }

  __m256i first_;
  __m256i second_;
};

// Classifies ASCII characters only. The compiler drops the masks that a caller doesn't use.
HOTOPS_AVX2 inline ClassMasks classify_ascii(const ByteBlock& block) {
  ClassMasks masks{};
  masks.upper = block.between('A', 'Z');
  masks.lower = block.between('a', 'z');
  masks.number = block.between('0', '9');
  masks.space = block.equal_to(' ');
  masks.white = masks.space | block.between('\t', '\r');
  masks.symbol = block.between('!', '~') & ~(masks.letter() | masks.number);
  masks.non_ascii = block.with_bit(0x80);
  masks.newline = block.equal_to('\n') | block.equal_to('\r');
  masks.apostrophe = block.equal_to('\'');
  masks.slash = block.equal_to('/');
  return masks;
}

// Classifies the blocks of valid UTF-8. They must be requested in order.
class BlockClassifier {
 public:
  explicit BlockClassifier(std::string_view text) : text_(text) {}

  HOTOPS_AVX2 ClassMasks operator()(size_t base) {
    const char* bytes = text_.block_at(base);
    const ByteBlock block(bytes);
    ClassMasks masks = classify_ascii(block);
    if (masks.non_ascii == 0) return masks;

    masks.continuation = block.between(0x80, 0xBF);
    // Each character writes its class four times, and the next one overwrites the excess.
    std::memcpy(by_byte_.data(), &by_byte_[kBlockBytes], sizeof(uint32_t));
    for (uint64_t leads = masks.non_ascii ^ masks.continuation; leads != 0; leads &= leads - 1) {
      const int at = std::countr_zero(leads);
      const uint32_t four = classes_[read_multibyte_character(bytes + at)] * 0x01010101U;
      std::memcpy(&by_byte_[at], &four, sizeof(four));
    }
    const ByteBlock non_ascii(by_byte_.data());
    masks.upper |= masks.non_ascii & non_ascii.with_bit(kUpper);
    masks.lower |= masks.non_ascii & non_ascii.with_bit(kLower);
    masks.mark = masks.non_ascii & non_ascii.with_bit(kMark);
    masks.number |= masks.non_ascii & non_ascii.with_bit(kNumber);
    masks.white |= masks.non_ascii & non_ascii.with_bit(kWhite);
    masks.symbol |= masks.non_ascii & non_ascii.with_bit(kSymbol);
    masks.han = masks.non_ascii & non_ascii.with_bit(kHan);
    return masks;
  }

 private:
  // Decodes a character of two to four bytes without a branch. Reads four.
  HOTOPS_AVX2 static char32_t read_multibyte_character(const char* bytes) {
    uint32_t word = 0;
    std::memcpy(&word, bytes, sizeof(word));
    word = __builtin_bswap32(word);
    const int length = std::countl_one(word);
    const uint32_t lead = word >> 24 & 0x7F >> length;
    const uint32_t tail = (word >> 4 & 0x3F000) | (word >> 2 & 0xFC0) | (word & 0x3F);
    return (lead << 18 | tail) >> (24 - 6 * length);
  }

  PaddedText text_;
  CharClasses classes_;
  std::array<char, kBlockBytes + sizeof(uint32_t)> by_byte_{};
};
#endif

}  // namespace hotops::tokenizer
