// The steps that change a piece's text and hand it on whole.
#pragma once

#include <string>

#include "core/tokenizer/pre_tokenizers/pre_tokenizer.h"

namespace hotops::tokenizer::pre_tokenizers {

// Spells each byte in GPT-2's alphabet.
PreTokenizer spell_bytes();

// Puts `marker` before each piece, or only the text's first, that starts with neither it nor a
// space.
PreTokenizer prefix_marker(std::string marker, bool only_first);

// Writes `marker`, one character, for each space.
PreTokenizer mark_spaces(std::string marker);

}  // namespace hotops::tokenizer::pre_tokenizers
