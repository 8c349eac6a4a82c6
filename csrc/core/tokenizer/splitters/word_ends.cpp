#include "core/tokenizer/splitters/word_ends.h"

#include <optional>

#include "core/tokenizer/unicode/unicode.h"
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {
namespace {

constexpr CharClass kEnd = 0x80;
constexpr CharClass kNotOther = kLetter | kNumber | kWhite | kEnd;

bool is_newline(char byte) { return byte == '\n' || byte == '\r'; }

// Scans from the start of a word. A change in any class of `barriers` reads as the end of the text.
class Scanner {
 public:
  Scanner(std::string_view text, size_t begin, CharClass barriers = 0) : text_(text) {
    side_ = at(begin) & barriers;
    barriers_ = barriers;
  }

  char byte(size_t position) const { return position < text_.size() ? text_[position] : '\0'; }
  size_t after(size_t position) const { return position + utf8_length(text_[position]); }

  CharClass at(size_t position) const {
    if (position == text_.size()) return kEnd;
    const CharClass found = classes_[read_utf8(text_, position)];
    return (found & barriers_) == side_ ? found : kEnd;
  }

  bool is(size_t position, CharClass any_of) const { return (at(position) & any_of) != 0; }

  size_t skip(size_t position, CharClass any_of) const {
    while (is(position, any_of)) position = after(position);
    return position;
  }

  size_t skip_to(size_t position, CharClass any_of) const {
    while (!is(position, any_of)) position = after(position);
    return position;
  }

  size_t skip_digits(size_t position, int limit) const {
    for (; limit > 0 && is(position, kNumber); --limit) position = after(position);
    return position;
  }

  size_t skip_newlines(size_t position, bool and_slashes = false) const {
    while (!is(position, kEnd) &&
           (is_newline(byte(position)) || (and_slashes && byte(position) == '/'))) {
      ++position;
    }
    return position;
  }

  size_t skip_a_space(size_t position) const { return position + (byte(position) == ' ' ? 1 : 0); }

  // 's|'t|'re|'ve|'m|'ll|'d
  size_t skip_contraction(size_t position, bool any_case) const {
    if (byte(position) != '\'') return position;
    const auto letter = [&](size_t i) { return byte(position + i) | (any_case ? 0x20 : 0); };
    const int first = letter(1);
    if (first == 's' || first == 't' || first == 'm' || first == 'd') return position + 2;
    const bool is_long =
        (first == 'r' || first == 'v') ? letter(2) == 'e' : first == 'l' && letter(2) == 'l';
    return is_long || (any_case && text_.substr(position + 1).starts_with("\u017F")) ? position + 3
                                                                                     : position;
  }

  // Matches \s*[\r\n]+|\s+(?!\S)|\s+. The first alternative applies only with `to_last_newline`.
  size_t skip_white_space(size_t begin, bool to_last_newline) const {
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

bool can_prefix_letters(const Scanner& scanner, size_t position) {
  return !scanner.is(position, kLetter | kNumber) && !is_newline(scanner.byte(position));
}

// The alternatives that cl100k and o200k share after those for letters.
size_t end_without_letters(const Scanner& scanner, size_t begin, int max_digits, bool slashes) {
  if (scanner.is(begin, kNumber)) return scanner.skip_digits(begin, max_digits);
  const size_t body = scanner.skip_a_space(begin);
  if (scanner.is(body, kNotOther)) return scanner.skip_white_space(begin, true);
  return scanner.skip_newlines(scanner.skip_to(body, kNotOther), slashes);
}

// Upper* Lower+, where caseless letters and marks count as both.
std::optional<size_t> end_of_lower_case(const Scanner& scanner, size_t position) {
  std::optional<size_t> end;
  for (; scanner.is(position, kUpper | kMark); position = scanner.after(position)) {
    if (scanner.is(position, kLower | kMark)) end = scanner.after(position);
  }
  return scanner.is(position, kLower) ? scanner.skip(position, kLower | kMark) : end;
}

}  // namespace

size_t gpt2_word_end(std::string_view text, size_t begin) {
  const Scanner scanner(text, begin);
  if (const size_t end = scanner.skip_contraction(begin, false); end > begin) return end;
  const size_t body = scanner.skip_a_space(begin);
  if (scanner.is(body, kLetter)) return scanner.skip(body, kLetter);
  if (scanner.is(body, kNumber)) return scanner.skip(body, kNumber);
  if (scanner.is(body, kNotOther)) return scanner.skip_white_space(begin, false);
  return scanner.skip_to(body, kNotOther);
}

size_t cl100k_word_end(std::string_view text, size_t begin, int max_digits) {
  const Scanner scanner(text, begin);
  if (const size_t end = scanner.skip_contraction(begin, true); end > begin) return end;
  const size_t body = can_prefix_letters(scanner, begin) ? scanner.after(begin) : begin;
  if (scanner.is(body, kLetter)) return scanner.skip(body, kLetter);
  return end_without_letters(scanner, begin, max_digits, false);
}

size_t o200k_word_end(std::string_view text, size_t begin, int max_digits, bool contractions) {
  const Scanner scanner(text, begin);
  const size_t body = can_prefix_letters(scanner, begin) ? scanner.after(begin) : begin;
  std::optional<size_t> end = end_of_lower_case(scanner, body);
  if (!end && scanner.is(begin, kMark)) end = body;
  if (!end && scanner.is(body, kUpper)) end = scanner.skip(body, kUpper);
  if (!end) return end_without_letters(scanner, begin, max_digits, true);
  return contractions ? scanner.skip_contraction(*end, true) : *end;
}

size_t deepseek_word_end(std::string_view text, size_t begin) {
  constexpr CharClass kAlphabetic = kLetter | kMark;
  const Scanner scanner(text, begin, kNumber | kHan);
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

}  // namespace hotops::tokenizer
