#include "core/tokenizer/unicode/format2.h"

#include <algorithm>

namespace hotops::tokenizer::format2 {
namespace {

using Range = CodeRange;

struct CodeValue {
  char32_t code;
  uint32_t value;
};

#include "core/tokenizer/unicode/format2_tables.inc"

// The entry of `code`, or a zeroed one.
template <class Entry>
Entry entry_of(std::span<const Entry> table, char32_t code) {
  const auto entry = std::ranges::lower_bound(table, code, {}, &Entry::code);
  return entry != table.end() && entry->code == code ? *entry : Entry{};
}

}  // namespace

std::span<const CodeText> new_composites() { return kNewCanonical; }

std::u32string_view new_decomposition(char32_t code, bool compatibly) {
  return entry_of<CodeText>(compatibly ? kNewCompatible : new_composites(), code).text;
}

uint8_t new_combining_class(char32_t code) {
  return entry_of<CodeValue>(kNewCombiningClasses, code).value;
}

char32_t new_lowercase(char32_t code) { return entry_of<CodeValue>(kNewLowercase, code).value; }

const properties::CodeBitmap& punctuation_marks() {
  static const properties::CodeBitmap members(kPunctuation);
  return members;
}

const properties::CodeBitmap& numerals() {
  static const properties::CodeBitmap members(kDigits);
  return members;
}

const properties::CodeBitmap& word_characters() {
  static const properties::CodeBitmap members(kWordCharacters);
  return members;
}

}  // namespace hotops::tokenizer::format2
