#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace hotops::tokenizer {

// Skips to where one of a set of strings may start, judging by two bytes. Each string is in one of
// eight buckets, and each half of each byte has a table of the buckets that allow it.
class PairFilter {
 public:
  void add(std::string_view key);

  // The text's size if there is no such place.
  size_t next_candidate(std::string_view text, size_t from) const;

 private:
  using Table = std::array<uint8_t, 16>;

  size_t skip_with_avx2(std::string_view text, size_t from) const;

  std::array<Table, 2> low_{};
  std::array<Table, 2> high_{};
  std::array<uint8_t, 256> bucket_of_first_{};
  int first_bytes_ = 0;
  char first_byte_ = 0;  // If there is only one.
};

}  // namespace hotops::tokenizer
