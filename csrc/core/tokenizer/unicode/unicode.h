// Character properties as in Hugging Face's tokenizers, independent of the system's Unicode
// version. The generate_*.py scripts beside this file write the tables by probing that library.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>

#include "core/common/portability.h"
#include "core/tokenizer/format.h"

namespace hotops::tokenizer {

// Bit flags for the character classes that the hand-written splitters distinguish.
using CharClass = uint8_t;
inline constexpr CharClass kUpper = 1;  // A letter without case has both kUpper and kLower.
inline constexpr CharClass kLower = 2;
inline constexpr CharClass kLetter = kUpper | kLower;
inline constexpr CharClass kMark = 4;
inline constexpr CharClass kNumber = 8;
inline constexpr CharClass kWhite = 16;
inline constexpr CharClass kSymbol = 32;  // \p{P} or \p{S}
inline constexpr CharClass kHan = 64;     // The ideographs and kana that DeepSeek's regex isolates.

inline constexpr char32_t kCodePoints = 0x110000;

// A view of one shared table; hot loops keep a copy in registers.
class CharClasses {
 public:
  CharClasses();
  // A view of a copy of table(), such as one on a GPU.
  explicit CharClasses(const CharClass* copy) : table_(copy) {}

  HOTOPS_HOST_DEVICE CharClass operator[](char32_t code) const { return table_[code]; }
  std::span<const CharClass> table() const { return {table_, kCodePoints}; }

 private:
  const CharClass* table_;
};

// An added token with single_word doesn't match next to such a character.
bool is_word_character(char32_t code, Format format);

// What StripAccents removes.
bool is_mark(char32_t code);

// The simple mapping, one character to one.
char32_t to_lowercase(char32_t code);

// The full compatibility decomposition of one character.
std::u32string decompose_compatibly(char32_t code);

}  // namespace hotops::tokenizer
