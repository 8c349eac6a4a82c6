// The characters that a cluster turns into, while they are reordered and composed.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <vector>

#include "core/tokenizer/text/piece.h"

namespace hotops::tokenizer {

// Origins go by count, not by identity: a part has that of the next input character if it takes
// the place of any, and else that of the last one taken. So reordered marks swap their origins.
struct Part {
  char32_t code;
  uint8_t combining_class = 0;
  size_t taken = 0;
};

class Parts {
 public:
  Parts() { items.reserve(kOnStack); }

  // The first part takes the place of `taken` input characters.
  void add_decomposed(char32_t code, bool compatibly, size_t taken = 1);
  void sort_marks();
  void compose_pairs();

  // In place of the input from the rewriter's position to `end`.
  void write(Rewriter& rewriter, size_t end) const;

 private:
  static constexpr size_t kOnStack = 32;

  alignas(Part) std::array<std::byte, kOnStack * sizeof(Part)> stack_;
  std::pmr::monotonic_buffer_resource memory_{stack_.data(), stack_.size()};

 public:
  std::pmr::vector<Part> items{&memory_};
};

}  // namespace hotops::tokenizer
