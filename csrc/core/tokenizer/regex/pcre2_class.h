#pragma once

#include <string>

#include "core/tokenizer/unicode/code_set.h"

namespace hotops::tokenizer {

// A single PCRE2 item that matches exactly this set, whichever Unicode version PCRE2 has.
std::string pcre2_class(const CodeSet& set);

}  // namespace hotops::tokenizer
