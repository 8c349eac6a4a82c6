// The classes of characters that Hugging Face's regexes and pre-tokenizers go by.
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
CodeSet in_any_case(const CodeSet& set);

// A character that equals several when case is ignored, as ß equals ss.
struct LongFold {
  char32_t code;
  std::u32string_view folded;
};
// The shortest come first, and equal foldings are neighbours.
std::span<const LongFold> long_folds();

// A bit for each code point, for loops over text.
class Membership {
 public:
  explicit Membership(std::span<const CodeRange> ranges);

  bool contains(char32_t code) const {
    return code / 64 < bits_.size() && (bits_[code / 64] >> code % 64 & 1) != 0;
  }

 private:
  std::vector<uint64_t> bits_;
};

const Membership& spaces();
// As Whitespace, Punctuation and Digits see them, which is not as a regex does.
const Membership& word_characters();
const Membership& punctuation_marks();
const Membership& numerals();

// A number for the script of each code point, as UnicodeScripts sees it. It is kAnyScript for
// those that go with any script, as do all beyond the table.
std::span<const uint8_t> scripts();
inline constexpr uint8_t kAnyScript = 0;

}  // namespace hotops::tokenizer::properties
