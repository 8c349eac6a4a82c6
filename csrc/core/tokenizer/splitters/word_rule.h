#pragma once

namespace hotops::tokenizer {

// Names one of the regexes that have a hand-written splitter.
struct WordRule {
  enum class Family { kGpt2, kCl100k, kO200k, kDeepSeek };

  Family family;
  int max_digits = 0;         // Of cl100k and o200k.
  bool contractions = false;  // Of o200k.
};

}  // namespace hotops::tokenizer
