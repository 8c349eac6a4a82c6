// PCRE2 for what Oniguruma matches under (?i). The cases are spelled out, since the two libraries
// know different letters, and only Oniguruma lets one character equal several.
#pragma once

#include <string>
#include <string_view>

#include "core/tokenizer/unicode/code_set.h"

namespace hotops::tokenizer {

// In a look-behind, each character matches only single characters.
std::string caseless_string(std::u32string_view codes, bool looks_behind);

// The result is one item, which a quantifier may follow.
std::string caseless_bracket(const CodeSet& members, bool is_negated);

}  // namespace hotops::tokenizer
