// The steps that change a piece's text and hand it on whole.
#pragma once

#include <string>

#include "core/tokenizer/pre_tokenizers/pre_tokenizer.h"

namespace hotops::tokenizer::pre_tokenizers {

// Puts a space before each piece that has none.
PreTokenizer prefix_space();

// Spells each byte in GPT-2's alphabet.
PreTokenizer spell_bytes();

// Which pieces get a marker in front, if they have none.
enum class Prepend { kAlways, kFirst, kNever };

// Writes `marker`, one character, for each space.
PreTokenizer mark_spaces(std::string marker, Prepend prepend);

}  // namespace hotops::tokenizer::pre_tokenizers
