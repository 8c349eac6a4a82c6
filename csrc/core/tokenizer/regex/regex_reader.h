#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/tokenizer/unicode/code_set.h"

namespace hotops::tokenizer {

// A position in a regex of Oniguruma's syntax, which reads the items that stand for one character.
class RegexReader {
 public:
  // Counts a level of groups or classes while it lives, to keep the recursion off the stack's end.
  class Nesting {
   public:
    explicit Nesting(RegexReader& reader);
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --depth_; }

   private:
    int& depth_;
  };

  struct Bracket {
    CodeSet members;
    bool is_negated;
  };

  explicit RegexReader(std::string_view regex) : regex_(regex) {}

  std::string_view rest() const { return regex_.substr(position_); }
  bool at_end() const { return position_ == regex_.size(); }
  bool sees(std::string_view text) const { return rest().starts_with(text); }
  void skip(size_t bytes) { position_ += bytes; }
  bool take(std::string_view text);
  char32_t take_code();
  std::string_view take_through(char closer);

  // Plain or escaped.
  char32_t take_literal();
  // \d, \p{L} and their like, if one comes next.
  std::optional<CodeSet> take_class_escape(bool in_bracket);
  // What follows a [.
  Bracket take_bracket();

  [[noreturn]] void fail(const std::string& problem) const;
  [[noreturn]] void unsupported(const std::string& what) const { fail(what + " is not supported"); }

 private:
  char32_t take_number(int base, size_t fewest_digits, size_t most_digits);
  char32_t take_escaped_bytes();
  std::optional<CodeSet> take_posix_class();
  std::optional<CodeSet> take_inner_class();
  CodeSet take_union(bool is_first);

  std::string_view regex_;
  size_t position_ = 0;
  int depth_ = 0;
};

// What \w and \b go by outside brackets.
CodeSet bare_word_characters();

}  // namespace hotops::tokenizer
