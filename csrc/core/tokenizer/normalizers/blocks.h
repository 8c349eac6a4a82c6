// Iterates over text in 64-byte blocks, so that a loop can visit only the bytes that a bit mask
// selects and copy the others with fixed-size moves.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <utility>

#include "core/common/simd.h"

namespace hotops::tokenizer {

struct Block {
  static constexpr size_t kSize = 64;
  static constexpr size_t kReadable = 3 * kSize;

  // kReadable bytes can always be read from here: the block, the text after it, then padding.
  const char* bytes;
  size_t size;
  size_t start;

  // A bit for each byte that passes the test, which should have no branches.
  template <class Test>
  uint64_t where(const Test& test) const {
    static_assert(std::endian::native == std::endian::little);
    constexpr uint64_t kGatherLowBits = 0x0102040810204080;
    std::array<uint8_t, kSize> passed;
    for (size_t i = 0; i < kSize; ++i) passed[i] = test(bytes[i]);
    const auto words = std::bit_cast<std::array<uint64_t, kSize / 8>>(passed);
    uint64_t bits = 0;
    for (size_t i = 0; i < words.size(); ++i) bits |= (words[i] * kGatherLowBits >> 56) << 8 * i;
    return bits & ~uint64_t{0} >> (kSize - size);
  }
};

// Stops once `visit` returns false.
template <class Visit>
void for_each_block(std::string_view text, const Visit& visit) {
  vectorized([&] {
    Visit own = visit;  // A local copy can't be aliased, so its captures stay in registers.
    std::array<char, 2 * Block::kReadable> tail;
    const char* bytes = text.data();
    bool is_in_tail = false;
    for (size_t start = 0; start < text.size(); start += Block::kSize) {
      const size_t left = text.size() - start;
      if (left < Block::kReadable && !std::exchange(is_in_tail, true)) {
        tail.fill(0);
        bytes = static_cast<const char*>(std::memcpy(tail.data(), bytes, left));
      }
      if (!own(Block{bytes, std::min(left, Block::kSize), start})) return;
      bytes += Block::kSize;
    }
  });
}

}  // namespace hotops::tokenizer
