#pragma once

#include <string>
#include <string_view>

namespace hotops::tokenizer {

// Translates a regex from the syntax of Oniguruma, which `tokenizers` uses, so that compile_pcre2
// gives the same matches. If it can't, it throws std::invalid_argument with the construct and its
// position.
std::string translate_to_pcre2(std::string_view regex);

}  // namespace hotops::tokenizer
