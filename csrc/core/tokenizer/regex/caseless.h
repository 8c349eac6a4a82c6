// Builds PCRE2 syntax for what Oniguruma matches under (?i). Each case variant is listed
// explicitly, because the two libraries know different letters, and only Oniguruma lets one
// character match several (ß and ss).
#pragma once

#include <string>
#include <string_view>

#include "core/tokenizer/unicode/code_set.h"

namespace hotops::tokenizer {

// In a look-behind, multi-character case folding doesn't apply.
std::string caseless_string(std::u32string_view codes, bool looks_behind);

// The result is one item, which a quantifier may follow.
std::string caseless_bracket(const CodeSet& members, bool is_negated);

}  // namespace hotops::tokenizer
