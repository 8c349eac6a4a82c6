#pragma once

#include <vector>

#include "core/tokenizer/splitters/splitter.h"

namespace hotops::tokenizer {

// Regexes that are applied in turn, and the splitter that does their work.
struct KnownPatterns {
  std::vector<std::string> patterns;
  SharedSplitter (*splitter)();
};

std::vector<KnownPatterns> known_patterns();

}  // namespace hotops::tokenizer
