// The pre-tokenizer steps that change a piece's text without splitting it.
#pragma once

#include <string>

#include "core/tokenizer/pre_tokenizers/pre_tokenizer.h"

namespace hotops::tokenizer::pre_tokenizers {

// Maps each byte to its character in the ByteLevel alphabet.
PreTokenizer map_to_byte_level();

// Prepends `marker` to a piece unless it starts with the marker or a space. With `only_first`, only
// the piece at the start of the text gets it.
PreTokenizer prefix_marker(std::string marker, bool only_first);

// Replaces each space with `marker`, which is one character.
PreTokenizer mark_spaces(std::string marker);

}  // namespace hotops::tokenizer::pre_tokenizers
