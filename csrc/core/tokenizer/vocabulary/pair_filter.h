#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace hotops::tokenizer {

// A SIMD prefilter for multi-string search, as in the Teddy algorithm. It finds positions whose
// next two bytes could start one of the keys. Each key belongs to one of eight buckets, and each
// nibble of the two bytes indexes a table of the buckets that allow it.
class PairFilter {
 public:
  void add(std::string_view key);

  // The first position at or after `from` where a key may start, or text.size() if there is none.
  size_t next_candidate(std::string_view text, size_t from) const;

 private:
  using Table = std::array<uint8_t, 16>;

  size_t skip_with_avx2(std::string_view text, size_t from) const;

  std::array<Table, 2> low_{};
  std::array<Table, 2> high_{};
  std::array<uint8_t, 256> bucket_of_first_{};
  int first_bytes_ = 0;
  char first_byte_ = 0;  // Valid if all keys start with the same byte.
};

}  // namespace hotops::tokenizer
