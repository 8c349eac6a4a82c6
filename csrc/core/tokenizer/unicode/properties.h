// The character classes that the regexes and pre-tokenizers of Hugging Face's tokenizers use.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/tokenizer/unicode/code_set.h"

namespace hotops::tokenizer::properties {

// What \p{name} matches. Case, spaces, hyphens and underscores in the name don't count.
std::optional<CodeSet> named(std::string_view name);

// Adds the characters that equal a member when case is ignored.
CodeSet with_all_cases(const CodeSet& set);

// A character whose case folding has several characters, as ß folds to ss.
struct LongFold {
  char32_t code;
  std::u32string_view folded;
};
// Sorted by the folding's length, with equal foldings adjacent.
std::span<const LongFold> long_folds();

// A set of code points as a bitmap, for fast tests in loops over text.
class CodeBitmap {
 public:
  explicit CodeBitmap(std::span<const CodeRange> ranges);

  bool contains(char32_t code) const {
    return code / 64 < bits_.size() && (bits_[code / 64] >> code % 64 & 1) != 0;
  }

 private:
  std::vector<uint64_t> bits_;
};

const CodeBitmap& spaces();
// The classes of the Whitespace, Punctuation and Digits pre-tokenizers. The regex classes differ.
const CodeBitmap& word_characters();
const CodeBitmap& punctuation_marks();
const CodeBitmap& numerals();

// Each code point's script number, for the UnicodeScripts pre-tokenizer. kAnyScript marks those
// that fit any script, as do all code points beyond the table.
std::span<const uint8_t> scripts();
inline constexpr uint8_t kAnyScript = 0;

}  // namespace hotops::tokenizer::properties
