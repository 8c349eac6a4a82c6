// The output characters of one cluster, while they are reordered and composed.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <vector>

#include "core/tokenizer/format.h"
#include "core/tokenizer/text/piece.h"

namespace hotops::tokenizer {

// One output character. `taken` is how many input characters it consumes. As in Hugging Face's
// tokenizers, origins are assigned by position: a part gets the origin of the next input character
// if it consumes any, and otherwise that of the last one consumed. So reordered marks swap origins.
struct Part {
  char32_t code;
  uint8_t combining_class = 0;
  size_t taken = 0;
};

class Parts {
 public:
  explicit Parts(Format format) : format_(format) { items.reserve(kInlineParts); }

  // Appends the decomposition of `code`. Its first part consumes `taken` input characters.
  void add_decomposed(char32_t code, bool compatibly, size_t taken = 1);
  void sort_marks();
  void compose_pairs();

  // Replaces the input from the rewriter's position to `end` with the parts.
  void write(Rewriter& rewriter, size_t end) const;

 private:
  static constexpr size_t kInlineParts = 32;

  Format format_;
  alignas(Part) std::array<std::byte, kInlineParts * sizeof(Part)> stack_;
  std::pmr::monotonic_buffer_resource memory_{stack_.data(), stack_.size()};

 public:
  std::pmr::vector<Part> items{&memory_};
};

}  // namespace hotops::tokenizer
