#pragma once

#include <string>

#include "core/tokenizer/unicode/code_set.h"

namespace hotops::tokenizer {

// One item of a PCRE2 regex that matches just this set, whichever Unicode that library knows.
std::string pcre2_class(const CodeSet& set);

}  // namespace hotops::tokenizer
