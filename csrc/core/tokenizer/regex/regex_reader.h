#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/tokenizer/unicode/code_set.h"

namespace hotops::tokenizer {

// A cursor over a regex in Oniguruma's syntax. It parses the items that match one character.
class RegexReader {
 public:
  // A scope guard that limits the nesting of groups and classes, to prevent a stack overflow.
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

  // Reads a plain or escaped character.
  char32_t take_literal();
  // Reads an escape such as \d or \p{L}, if one comes next.
  std::optional<CodeSet> take_class_escape(bool in_bracket);
  // Reads a bracketed class, after its opening [.
  Bracket take_bracket();

  [[noreturn]] void fail(const std::string& problem) const;
  [[noreturn]] void unsupported(const std::string& what) const { fail(what + " is not supported"); }

 private:
  char32_t take_number(int base, size_t min_digits, size_t max_digits);
  char32_t take_escaped_bytes();
  std::optional<CodeSet> take_posix_class();
  std::optional<CodeSet> take_inner_class();
  CodeSet take_union(bool is_first);

  std::string_view regex_;
  size_t position_ = 0;
  int depth_ = 0;
};

// The word characters of \w and \b outside brackets.
CodeSet bare_word_characters();

}  // namespace hotops::tokenizer
