#include "core/tokenizer/vocabulary/pair_filter.h"

#include <algorithm>
#include <bit>

#include "core/common/simd.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace hotops::tokenizer {

void PairFilter::add(std::string_view key) {
  uint8_t& bucket = bucket_of_first_[static_cast<uint8_t>(key[0])];
  first_byte_ = key[0];
  if (bucket == 0) bucket = 1 << first_bytes_++ % 8;
  for (size_t i = 0; i < 2; ++i) {
    for (int nibble = 0; nibble < 16; ++nibble) {
      if (i == key.size() || nibble == (key[i] & 15)) low_[i][nibble] |= bucket;
      if (i == key.size() || nibble == (key[i] >> 4 & 15)) high_[i][nibble] |= bucket;
    }
  }
}

#ifdef __x86_64__
HOTOPS_AVX2 size_t PairFilter::skip_with_avx2(std::string_view text, size_t from) const {
  constexpr size_t kStride = sizeof(__m256i);
  const __m256i nibble = _mm256_set1_epi8(15);
  for (; from + kStride < text.size(); from += kStride) {
    __m256i buckets = _mm256_set1_epi8(-1);
    for (size_t i = 0; i < 2; ++i) {
      const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(&text[from + i]));
      const __m256i low =
          _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(&low_[i])));
      const __m256i high =
          _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(&high_[i])));
      buckets &= _mm256_shuffle_epi8(low, bytes & nibble) &
                 _mm256_shuffle_epi8(high, _mm256_srli_epi16(bytes, 4) & nibble);
    }
    const uint32_t found = ~_mm256_movemask_epi8(_mm256_cmpeq_epi8(buckets, __m256i{}));
    if (found != 0) return from + std::countr_zero(found);
  }
  return from;
}
#endif

size_t PairFilter::next_candidate(std::string_view text, size_t from) const {
  if (first_bytes_ == 0) return text.size();
  // In most vocabularies all added tokens start with one byte, such as '<', that is rare in prose.
  if (first_bytes_ == 1) from = std::min(text.find(first_byte_, from), text.size());
#ifdef __x86_64__
  if (use_avx2()) from = skip_with_avx2(text, from);
#endif
  while (from < text.size() && bucket_of_first_[static_cast<uint8_t>(text[from])] == 0) ++from;
  return from;
}

}  // namespace hotops::tokenizer
