// The steps that cut a piece into parts and leave its text as it is.
#pragma once

#include <memory>

#include "core/tokenizer/pre_tokenizers/pre_tokenizer.h"
#include "core/tokenizer/regex/pattern.h"

namespace hotops::tokenizer::pre_tokenizers {

// What becomes of a delimiter.
enum class Behavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

// With `invert`, the delimiters are the stretches between the matches.
PreTokenizer by_pattern(std::shared_ptr<const Pattern> pattern, Behavior behavior, bool invert);
PreTokenizer by_splitter(const SharedSplitter& splitter);
PreTokenizer by_delimiter(char32_t delimiter);
PreTokenizer by_punctuation(Behavior behavior);
PreTokenizer by_digits(bool individually);
PreTokenizer by_scripts();
PreTokenizer by_length(size_t characters);

// These three drop white space. They are WhitespaceSplit, Whitespace and BertPreTokenizer.
PreTokenizer by_spaces();
PreTokenizer by_spaces_and_word_edges();
PreTokenizer by_spaces_and_punctuation();

}  // namespace hotops::tokenizer::pre_tokenizers
