// The character data in which `tokenizers` 1.x, and so format 2.0, differs from 0.23.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "core/tokenizer/unicode/properties.h"

namespace hotops::tokenizer::format2 {

struct CodeText {
  char32_t code;
  std::u32string_view text;
};

// The canonical decompositions that 0.23 lacks. All of them compose again.
std::span<const CodeText> new_composites();

// Each of these is empty or 0 if the two libraries agree on `code`.
std::u32string_view new_decomposition(char32_t code, bool compatibly);
uint8_t new_combining_class(char32_t code);
char32_t new_lowercase(char32_t code);

// The classes of the Punctuation and Digits pre-tokenizers.
const properties::CodeBitmap& punctuation_marks();
const properties::CodeBitmap& numerals();
// The characters that an added token with single_word must not touch.
const properties::CodeBitmap& word_characters();

}  // namespace hotops::tokenizer::format2
