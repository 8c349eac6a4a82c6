#include "core/tokenizer/splitters/splitter.h"

#include "core/tokenizer/unicode/unicode.h"
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {

// No known pattern looks past a single space or newline. The exception is o200k, where punctuation
// continues through a newline into a slash.
size_t Splitter::next_boundary(std::string_view text, size_t from) const {
  const auto is_white = [&, classes = CharClasses()](size_t position) {
    return (classes[character_around(text, position)] & kWhite) != 0;
  };
  for (size_t i = from + 1; i + 1 < text.size(); ++i) {
    if ((text[i] != ' ' && text[i] != '\n') || is_white(i - 1) || is_white(i + 1)) continue;
    if (text[i] == ' ') return i;
    if (text[i + 1] != '/') return i + 1;
  }
  return text.size();
}

}  // namespace hotops::tokenizer
