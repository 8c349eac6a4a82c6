// Character properties as Hugging Face's tokenizers sees them, whatever Unicode the system has.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>

namespace hotops::tokenizer {

// \p{L}, \p{N}, \s and the rest. The SIMD splitter reads the values as two bit planes.
enum class CharClass : uint8_t { kOther = 0, kLetter = 1, kNumber = 2, kSpace = 3 };

// A view of one shared table; hot loops keep a copy in registers.
class CharClasses {
 public:
  CharClasses();

  CharClass operator[](char32_t code) const {
    return table_[std::min<size_t>(code, table_.size() - 1)];
  }

 private:
  std::span<const CharClass> table_;
};

// Mn, Mc or Me.
bool is_mark(char32_t code);

// The simple mapping, one character to one.
char32_t to_lowercase(char32_t code);

// The full compatibility decomposition of one character.
std::u32string decompose_compatibly(char32_t code);

}  // namespace hotops::tokenizer
