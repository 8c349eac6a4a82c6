// Scalar versions of the known regexes, for the CPU and the GPU. Each takes the start of a word and
// returns its end.
#pragma once

#include "core/tokenizer/splitters/word_rule.h"
#include "core/tokenizer/unicode/unicode.h"
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {
namespace word_ends {

inline constexpr CharClass kEnd = 0x80;
inline constexpr CharClass kNotOther = kLetter | kNumber | kWhite | kEnd;

HOTOPS_HOST_DEVICE bool is_newline(char byte) { return byte == '\n' || byte == '\r'; }

// Scans from the start of a word. A change in any class of `barriers` reads as the end of the text.
class Scanner {
 public:
  HOTOPS_HOST_DEVICE Scanner(std::string_view text, CharClasses classes, size_t begin,
                             CharClass barriers = 0)
      : text_(text), classes_(classes) {
    side_ = at(begin) & barriers;
    barriers_ = barriers;
  }

  HOTOPS_HOST_DEVICE char byte(size_t position) const {
    return position < text_.size() ? text_[position] : '\0';
  }
  HOTOPS_HOST_DEVICE size_t after(size_t position) const {
    return position + utf8_length(text_[position]);
  }

  HOTOPS_HOST_DEVICE CharClass at(size_t position) const {
    if (position == text_.size()) return kEnd;
    const CharClass found = classes_[read_utf8(text_, position)];
    return (found & barriers_) == side_ ? found : kEnd;
  }

  HOTOPS_HOST_DEVICE bool is(size_t position, CharClass any_of) const {
    return (at(position) & any_of) != 0;
  }

  HOTOPS_HOST_DEVICE size_t skip(size_t position, CharClass any_of) const {
    while (is(position, any_of)) position = after(position);
    return position;
  }

  HOTOPS_HOST_DEVICE size_t skip_to(size_t position, CharClass any_of) const {
    while (!is(position, any_of)) position = after(position);
    return position;
  }

  HOTOPS_HOST_DEVICE size_t skip_digits(size_t position, int limit) const {
    for (; limit > 0 && is(position, kNumber); --limit) position = after(position);
    return position;
  }

  HOTOPS_HOST_DEVICE size_t skip_newlines(size_t position, bool and_slashes = false) const {
    while (!is(position, kEnd) &&
           (is_newline(byte(position)) || (and_slashes && byte(position) == '/'))) {
      ++position;
    }
    return position;
  }

  HOTOPS_HOST_DEVICE size_t skip_a_space(size_t position) const {
    return position + (byte(position) == ' ' ? 1 : 0);
  }

  // 's|'t|'re|'ve|'m|'ll|'d
  HOTOPS_HOST_DEVICE size_t skip_contraction(size_t position, bool any_case) const {
    if (byte(position) != '\'') return position;
    const auto letter = [&](size_t i) { return byte(position + i) | (any_case ? 0x20 : 0); };
    const int first = letter(1);
    if (first == 's' || first == 't' || first == 'm' || first == 'd') return position + 2;
    const bool is_long =
        (first == 'r' || first == 'v') ? letter(2) == 'e' : first == 'l' && letter(2) == 'l';
    const bool is_long_s = byte(position + 1) == '\xC5' && byte(position + 2) == '\xBF';  // U+017F
    return is_long || (any_case && is_long_s) ? position + 3 : position;
  }

  // Matches \s*[\r\n]+|\s+(?!\S)|\s+. The first alternative applies only with `to_last_newline`.
  HOTOPS_HOST_DEVICE size_t skip_white_space(size_t begin, bool to_last_newline) const {
    size_t last = begin;
    size_t end = begin;
    size_t after_newline = 0;
    for (; is(end, kWhite); end = after(end)) {
      last = end;
      if (is_newline(byte(end))) after_newline = end + 1;
    }
    if (to_last_newline && after_newline != 0) return after_newline;
    return last == begin || is(end, kEnd) ? end : last;
  }

 private:
  std::string_view text_;
  CharClasses classes_;
  CharClass barriers_ = 0;
  CharClass side_ = 0;
};

HOTOPS_HOST_DEVICE bool can_prefix_letters(const Scanner& scanner, size_t position) {
  return !scanner.is(position, kLetter | kNumber) && !is_newline(scanner.byte(position));
}

// The alternatives that cl100k and o200k share after those for letters.
HOTOPS_HOST_DEVICE size_t end_without_letters(const Scanner& scanner, size_t begin, int max_digits,
                                              bool slashes) {
  if (scanner.is(begin, kNumber)) return scanner.skip_digits(begin, max_digits);
  const size_t body = scanner.skip_a_space(begin);
  if (scanner.is(body, kNotOther)) return scanner.skip_white_space(begin, true);
  return scanner.skip_newlines(scanner.skip_to(body, kNotOther), slashes);
}

// Upper* Lower+, where caseless letters and marks count as both. Gives 0 if there is no match.
HOTOPS_HOST_DEVICE size_t end_of_lower_case(const Scanner& scanner, size_t position) {
  size_t end = 0;
  for (; scanner.is(position, kUpper | kMark); position = scanner.after(position)) {
    if (scanner.is(position, kLower | kMark)) end = scanner.after(position);
  }
  return scanner.is(position, kLower) ? scanner.skip(position, kLower | kMark) : end;
}

HOTOPS_HOST_DEVICE size_t gpt2(const Scanner& scanner, size_t begin) {
  if (const size_t end = scanner.skip_contraction(begin, false); end > begin) return end;
  const size_t body = scanner.skip_a_space(begin);
  if (scanner.is(body, kLetter)) return scanner.skip(body, kLetter);
  if (scanner.is(body, kNumber)) return scanner.skip(body, kNumber);
  if (scanner.is(body, kNotOther)) return scanner.skip_white_space(begin, false);
  return scanner.skip_to(body, kNotOther);
}

HOTOPS_HOST_DEVICE size_t cl100k(const Scanner& scanner, size_t begin, int max_digits) {
  if (const size_t end = scanner.skip_contraction(begin, true); end > begin) return end;
  const size_t body = can_prefix_letters(scanner, begin) ? scanner.after(begin) : begin;
  if (scanner.is(body, kLetter)) return scanner.skip(body, kLetter);
  return end_without_letters(scanner, begin, max_digits, false);
}

HOTOPS_HOST_DEVICE size_t o200k(const Scanner& scanner, size_t begin, int max_digits,
                                bool contractions) {
  const size_t body = can_prefix_letters(scanner, begin) ? scanner.after(begin) : begin;
  size_t end = end_of_lower_case(scanner, body);
  if (end == 0 && scanner.is(begin, kMark)) end = body;
  if (end == 0 && scanner.is(body, kUpper)) end = scanner.skip(body, kUpper);
  if (end == 0) return end_without_letters(scanner, begin, max_digits, true);
  return contractions ? scanner.skip_contraction(end, true) : end;
}

HOTOPS_HOST_DEVICE size_t deepseek(const Scanner& scanner, size_t begin) {
  constexpr CharClass kAlphabetic = kLetter | kMark;
  if (scanner.is(begin, kNumber)) return scanner.skip_digits(begin, 3);
  const auto is_ascii = [&](size_t position, CharClass any_of) {
    return (scanner.byte(position) & 0x80) == 0 && scanner.is(position, any_of);
  };
  if (is_ascii(begin, kSymbol) && is_ascii(begin + 1, kLetter)) {
    size_t end = begin + 1;
    while (is_ascii(end, kLetter)) ++end;
    return end;
  }

  const auto starts_letters = [&](size_t position) {
    return scanner.is(position, kAlphabetic) ||
           (!scanner.is(position, kSymbol) && !is_newline(scanner.byte(position)) &&
            scanner.is(scanner.after(position), kAlphabetic));
  };
  if (starts_letters(begin)) return scanner.skip(scanner.after(begin), kAlphabetic);
  if (const size_t body = scanner.skip_a_space(begin); scanner.is(body, kSymbol)) {
    return scanner.skip_newlines(scanner.skip(body, kSymbol));
  }
  if (scanner.is(begin, kWhite)) return scanner.skip_white_space(begin, true);
  // Text that no alternative matches, such as control characters, is one word up to the next match.
  size_t end = begin;
  while (!scanner.is(end, kSymbol | kWhite | kEnd) && !starts_letters(end))
    end = scanner.after(end);
  return end;
}

}  // namespace word_ends

// `text` is valid UTF-8, and a word starts at `begin`.
HOTOPS_HOST_DEVICE size_t word_end(WordRule rule, CharClasses classes, std::string_view text,
                                   size_t begin) {
  using Family = WordRule::Family;
  if (rule.family == Family::kDeepSeek)
    return word_ends::deepseek({text, classes, begin, kNumber | kHan}, begin);
  const word_ends::Scanner scanner(text, classes, begin);
  if (rule.family == Family::kGpt2) return word_ends::gpt2(scanner, begin);
  if (rule.family == Family::kCl100k) return word_ends::cl100k(scanner, begin, rule.max_digits);
  return word_ends::o200k(scanner, begin, rule.max_digits, rule.contractions);
}

// Whether all the rules end a word between two characters, whatever surrounds them, and split the
// text before that point as if nothing followed it.
HOTOPS_HOST_DEVICE bool always_separate(CharClass before, CharClass after, char first_byte_after) {
  if ((before & kWhite) != 0) return false;
  if ((before & kNumber) != 0) return (after & kNumber) == 0;
  if ((before & kLetter) != 0) return (after & (kLetter | kMark)) == 0 && first_byte_after != '\'';
  return (after & (kNumber | kWhite)) != 0 && !word_ends::is_newline(first_byte_after);
}

}  // namespace hotops::tokenizer
