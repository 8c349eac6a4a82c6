// Character properties as in Hugging Face's tokenizers, independent of the system's Unicode
// version. The generate_*.py scripts beside this file write the tables by probing that library.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>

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

// A view of one shared table; hot loops keep a copy in registers.
class CharClasses {
 public:
  CharClasses();

  CharClass operator[](char32_t code) const { return table_[code]; }

 private:
  const CharClass* table_;
};

// An added token with single_word doesn't match next to such a character.
bool is_word_character(char32_t code);

// What StripAccents removes.
bool is_mark(char32_t code);

// The simple mapping, one character to one.
char32_t to_lowercase(char32_t code);

// The full compatibility decomposition of one character.
std::u32string decompose_compatibly(char32_t code);

}  // namespace hotops::tokenizer
