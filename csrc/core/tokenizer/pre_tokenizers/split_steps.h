// The pre-tokenizer steps that split a piece without changing its text.
#pragma once

#include <memory>

#include "core/tokenizer/pre_tokenizers/pre_tokenizer.h"
#include "core/tokenizer/regex/pattern.h"

namespace hotops::tokenizer::pre_tokenizers {

// What happens to a delimiter: the "behavior" field of tokenizer.json.
enum class Behavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

// With `invert`, the text between the matches is the delimiter.
PreTokenizer by_pattern(std::shared_ptr<const Pattern> pattern, Behavior behavior, bool invert);
PreTokenizer by_splitter(const SharedSplitter& splitter);
PreTokenizer by_delimiter(char32_t delimiter);
PreTokenizer by_punctuation(Behavior behavior, Format format);
PreTokenizer by_digits(bool individually, Format format);
PreTokenizer by_scripts();
PreTokenizer by_length(size_t characters);

// These three drop white space. They are WhitespaceSplit, Whitespace and BertPreTokenizer.
PreTokenizer by_spaces();
PreTokenizer by_spaces_and_word_edges();
PreTokenizer by_spaces_and_punctuation(Format format);

}  // namespace hotops::tokenizer::pre_tokenizers
