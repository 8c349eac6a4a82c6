// The pre-tokenizer steps that change a piece's text without splitting it.
#pragma once

#include <string>

#include "core/tokenizer/pre_tokenizers/pre_tokenizer.h"

namespace hotops::tokenizer::pre_tokenizers {

// Maps each byte to its character in the ByteLevel alphabet.
PreTokenizer map_to_byte_level();

// Which pieces get a marker in front. kAtTextStart asks where a piece's first character came from,
// so it leaves out a first piece whose start a normalizer has removed.
enum class Prepend { kAlways, kAtTextStart, kFirstPiece, kNever };

// Prepends `marker` to a piece unless it starts with the marker or a space.
PreTokenizer prefix_marker(std::string marker, Prepend prepend);

// Removes white space, and prepends `marker` to each word that doesn't start with it. `prepend`
// applies to a piece's first word.
PreTokenizer mark_words(std::string marker, Prepend prepend);

// Replaces each space with `marker`, which is one character.
PreTokenizer mark_spaces(std::string marker);

}  // namespace hotops::tokenizer::pre_tokenizers
