// Scalar versions of the known regexes. Each takes the start of a word and returns its end.
#pragma once

#include <cstddef>
#include <string_view>

namespace hotops::tokenizer {

size_t gpt2_word_end(std::string_view text, size_t begin);
size_t cl100k_word_end(std::string_view text, size_t begin, int max_digits);
size_t o200k_word_end(std::string_view text, size_t begin, int max_digits, bool contractions);
size_t deepseek_word_end(std::string_view text, size_t begin);

}  // namespace hotops::tokenizer
