#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "core/tokenizer/regex/pattern.h"

namespace hotops::tokenizer {

// Compiles a regex in PCRE2's own syntax, in which ^ and $ go by lines. Throws
// std::invalid_argument if PCRE2 refuses it. Errors in matching call it `name`.
std::shared_ptr<const Pattern> compile_pcre2(std::string_view regex, std::string name);

}  // namespace hotops::tokenizer
