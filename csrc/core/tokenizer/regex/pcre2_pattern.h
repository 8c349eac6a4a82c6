#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "core/tokenizer/regex/pattern.h"

namespace hotops::tokenizer {

// Compiles a regex in PCRE2's syntax, in multiline mode. Throws std::invalid_argument if it doesn't
// compile. `name` identifies it in the errors of matching.
std::shared_ptr<const Pattern> compile_pcre2(std::string_view regex, std::string name);

}  // namespace hotops::tokenizer
