#include "core/tokenizer/regex/regex_reader.h"

#include <algorithm>
#include <charconv>
#include <stdexcept>

#include "core/tokenizer/unicode/properties.h"
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {
namespace {

constexpr int kMaxGroupNesting = 64;

constexpr std::string_view kPosixClasses[] = {"alnum", "alpha", "ascii", "blank", "cntrl",
                                              "digit", "graph", "lower", "print", "punct",
                                              "space", "upper", "word",  "xdigit"};

CodeSet property(std::string_view name) { return properties::named(name).value(); }

}  // namespace

CodeSet RegexReader::word_characters(bool in_bracket) const {
  constexpr CodeRange kJoiners{0x200C, 0x200D};
  if (syntax_ == RegexSyntax::kRust) return property("word") | CodeSet({kJoiners});
  if (in_bracket) return property("word");
  // Outside brackets Oniguruma uses its own Latin-1 table, which adds superscripts and fractions.
  return property("word") | CodeSet({{0xB2, 0xB3}, {0xB9, 0xB9}, {0xBC, 0xBE}});
}

RegexReader::Nesting::Nesting(RegexReader& reader) : depth_(reader.depth_) {
  if (++depth_ > kMaxGroupNesting) reader.fail("groups or classes are nested too deeply");
}

bool RegexReader::take(std::string_view text) {
  if (!sees(text)) return false;
  skip(text.size());
  return true;
}

char32_t RegexReader::take_code() {
  if (at_end()) fail("the regex ends too soon");
  return read_utf8(regex_, position_);
}

std::string_view RegexReader::take_through(char closer) {
  const std::string_view inside = rest().substr(0, rest().find(closer));
  if (inside.size() == rest().size()) fail(std::string("a ") + closer + " is missing");
  skip(inside.size() + 1);
  return inside;
}

char32_t RegexReader::take_literal() {
  if (!take("\\")) return take_code();
  if (take("x{") || (is_rust() && (take("u{") || take("U{")))) {
    const char32_t code = take_number(16, 1, 8);
    if (!take("}")) fail("a } is missing");
    return code;
  }
  if (take("x")) return is_rust() ? take_number(16, 2, 2) : take_escaped_bytes();
  if (is_rust() && take("U")) return take_number(16, 8, 8);
  if (take("u")) return take_number(16, 4, 4);
  if (sees("0")) return take_number(8, 1, 3);
  const char32_t code = take_code();
  if (code >= 0x80) return code;
  const auto letter = static_cast<char>(code);
  if (const size_t index = std::string_view("abtnvfre").find(letter); index != std::string::npos) {
    return "\a\b\t\n\v\f\r\x1B"[index];
  }
  // Any other character stands for itself, also a letter that has a meaning in other dialects.
  if (std::string_view("123456789CKMXYcgkoy").find(letter) != std::string::npos) {
    unsupported(std::string("\\") + letter);
  }
  return code;
}

char32_t RegexReader::take_number(int base, size_t min_digits, size_t max_digits) {
  const std::string_view digits = rest().substr(0, max_digits);
  uint32_t number = 0;
  const size_t length =
      std::from_chars(digits.data(), digits.data() + digits.size(), number, base).ptr -
      digits.data();
  if (length < min_digits) fail("an escape lacks digits");
  skip(length);
  return number;
}

// \xHH is a byte of UTF-8, not a code point.
char32_t RegexReader::take_escaped_bytes() {
  std::string bytes(1, static_cast<char>(take_number(16, 1, 2)));
  while (bytes.size() < utf8_length(bytes[0]) && take("\\x")) {
    bytes.push_back(static_cast<char>(take_number(16, 1, 2)));
  }
  if (valid_utf8_prefix(bytes) != bytes.size()) fail("the bytes given with \\x are not UTF-8");
  return character_at(bytes, 0);
}

std::optional<CodeSet> RegexReader::take_class_escape(bool in_bracket) {
  const auto word = [&] { return word_characters(in_bracket); };
  if (take("\\d")) return property("digit");
  if (take("\\D")) return ~property("digit");
  if (take("\\h")) return property("xdigit");
  if (take("\\H")) return ~property("xdigit");
  if (take("\\s")) return property("space");
  if (take("\\S")) return ~property("space");
  if (take("\\w")) return word();
  if (take("\\W")) return ~word();

  const bool is_capital = sees("\\P");
  if (!is_capital && !sees("\\p")) return std::nullopt;
  if (!is_rust() && !rest().substr(2).starts_with('{')) return std::nullopt;
  skip(2);
  const bool has_braces = take("{");
  const bool is_negated = (has_braces && take("^")) != is_capital;
  for (const char* key : {"Script=", "script=", "sc=", "General_Category=", "gc="}) {
    if (is_rust() && has_braces) take(key);
  }
  const std::string name =
      has_braces ? std::string(take_through('}')) : to_utf8(std::u32string(1, take_code()));
  std::optional<CodeSet> members = properties::named(name);
  if (!members) unsupported("\\p{" + name + "}");
  if (*members == property("word")) members = word();
  return is_negated ? negated(*members) : *members;
}

std::optional<CodeSet> RegexReader::take_posix_class() {
  if (!take("[:")) return std::nullopt;
  const bool is_negated = take("^");
  for (const std::string_view name : kPosixClasses) {
    if (!take(std::string(name) + ":]")) continue;
    CodeSet members = property(name == "punct" ? "posixpunct" : name);
    if (is_rust()) members = members & property("ascii");
    return is_negated ? negated(members) : members;
  }
  unsupported("a [: that opens no POSIX class");
}

std::optional<CodeSet> RegexReader::take_inner_class() {
  if (auto members = take_posix_class()) return members;
  if (!take("[")) return take_class_escape(true);
  const auto [members, is_negated] = take_bracket();
  return is_negated ? negated(members) : members;
}

CodeSet RegexReader::negated(const CodeSet& members) const {
  return ~(folds_ ? properties::with_all_cases(members) : members);
}

bool RegexReader::sees_set_operator() const {
  return sees("&&") || (is_rust() && (sees("--") || sees("~~")));
}

CodeSet RegexReader::take_union(bool is_first) {
  CodeSet classes;
  std::vector<CodeRange> ranges;
  const auto take_range_dash = [&] {
    return !sees("-]") && !sees("-&&") && !sees_set_operator() && take("-");
  };
  // A ] that comes first is a member.
  for (; !sees_set_operator() && (is_first || !sees("]")); is_first = false) {
    if (const auto members = take_inner_class()) {
      if (take_range_dash()) unsupported("a range that starts with a class");
      classes = classes | *members;
      continue;
    }
    const char32_t first = take_literal();
    char32_t last = first;
    if (take_range_dash()) {
      if (take_inner_class()) unsupported("a range that ends with a class");
      last = take_literal();
      if (last < first) fail("a range runs backwards");
    }
    ranges.push_back({first, last});
  }
  return classes | CodeSet(std::move(ranges));
}

RegexReader::Bracket RegexReader::take_bracket() {
  const Nesting nesting(*this);
  const bool is_negated = take("^");
  CodeSet members = take_union(true);
  while (sees_set_operator()) {
    const char operation = rest()[0];
    skip(2);
    const CodeSet other = take_union(false);
    const CodeSet common = members & other;
    members = operation == '&' ? common : (operation == '~' ? members | other : members) - common;
  }
  take("]");
  return {std::move(members), is_negated};
}

void RegexReader::fail(const std::string& problem) const {
  const auto characters = std::count_if(regex_.begin(), regex_.begin() + position_,
                                        [](char byte) { return !is_continuation(byte); });
  throw std::invalid_argument(problem + " (at character " + std::to_string(characters) + ")");
}

}  // namespace hotops::tokenizer
