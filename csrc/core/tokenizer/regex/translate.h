#pragma once

#include <string>
#include <string_view>

namespace hotops::tokenizer {

// Rewrites a regex of Oniguruma's, which `tokenizers` uses, so that compile_pcre2 gives the same
// matches. Throws std::invalid_argument, with the construct and its place, where it can't.
std::string translate_to_pcre2(std::string_view regex);

}  // namespace hotops::tokenizer
