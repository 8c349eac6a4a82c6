#pragma once

#include <string>
#include <string_view>

#include "core/tokenizer/regex/regex_reader.h"

namespace hotops::tokenizer {

// Translates a regex so that compile_pcre2 gives the matches that `tokenizers` gives. If it
// can't, it throws std::invalid_argument with the construct and its position.
std::string translate_to_pcre2(std::string_view regex, RegexSyntax syntax);

}  // namespace hotops::tokenizer
