#include "core/tokenizer/unicode/unicode.h"

#include <utf8proc.h>

#include <array>
#include <vector>

#include "core/tokenizer/unicode/format2.h"

namespace hotops::tokenizer {
namespace {

struct Range {
  char32_t first;
  char32_t last;
};

struct Mapping {
  char32_t from;
  char32_t to;
};

#include "core/tokenizer/unicode/unicode_tables.inc"

bool contains(std::span<const Range> ranges, char32_t code) {
  const auto range = std::partition_point(ranges.begin(), ranges.end(),
                                          [&](const Range& each) { return each.last < code; });
  return range != ranges.end() && range->first <= code;
}

std::vector<CharClass> build_class_table() {
  std::vector<CharClass> table(kCodePoints);
  const auto paint = [&](std::span<const Range> ranges, CharClass bit) {
    for (const Range& range : ranges) {
      for (char32_t code = range.first; code <= range.last; ++code) table[code] |= bit;
    }
  };
  constexpr Range kIdeographsAndKana[] = {{0x3040, 0x30FF}, {0x4E00, 0x9FA5}};
  paint(kNotSmallLetters, kUpper);
  paint(kNotCapitalLetters, kLower);
  paint(kRegexMarks, kMark);
  paint(kNumbers, kNumber);
  paint(kSpaces, kWhite);
  paint(kSymbols, kSymbol);
  paint(kIdeographsAndKana, kHan);
  return table;
}

}  // namespace

CharClasses::CharClasses() {
  static const std::vector<CharClass> table = build_class_table();
  table_ = table.data();
}

bool is_word_character(char32_t code, Format format) {
  return format == Format::kVersion2 ? format2::word_characters().contains(code)
                                     : contains(kWordCharacters, code);
}

bool is_mark(char32_t code) { return contains(kMarks, code); }

char32_t to_lowercase(char32_t code) {
  const auto* mapping = std::partition_point(std::begin(kLowercase), std::end(kLowercase),
                                             [&](const Mapping& each) { return each.from < code; });
  return mapping != std::end(kLowercase) && mapping->from == code ? mapping->to : code;
}

std::u32string decompose_compatibly(char32_t code) {
  // Decompositions never change, so any utf8proc agrees on the characters that the table lists.
  if (!contains(kDecomposable, code)) return {code};
  std::array<utf8proc_int32_t, 18> parts{};  // U+FDFA has the longest.
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT);
  const utf8proc_ssize_t count = utf8proc_decompose_char(
      static_cast<utf8proc_int32_t>(code), parts.data(), parts.size(), options, nullptr);
  return {parts.begin(), parts.begin() + count};
}

}  // namespace hotops::tokenizer
