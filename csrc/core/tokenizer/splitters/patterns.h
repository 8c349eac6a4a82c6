#pragma once

#include <vector>

#include "core/tokenizer/splitters/splitter.h"

namespace hotops::tokenizer {

// A sequence of regexes, and the hand-written splitter that is equivalent to it.
struct KnownPatterns {
  std::vector<std::string> patterns;
  SharedSplitter (*splitter)();
};

std::vector<KnownPatterns> known_patterns();

}  // namespace hotops::tokenizer
