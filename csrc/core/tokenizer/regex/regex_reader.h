#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/tokenizer/unicode/code_set.h"

namespace hotops::tokenizer {

// Format 1.0 has Oniguruma's regexes. Format 2.0 has those of Rust's fancy-regex, in its own syntax
// or in a mode that takes Oniguruma's line anchors, word characters and repeated intervals.
enum class RegexSyntax { kOniguruma, kRust, kRustAsOniguruma };

// A cursor over a regex. It parses the items that match one character.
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

  RegexReader(std::string_view regex, RegexSyntax syntax) : regex_(regex), syntax_(syntax) {}

  RegexSyntax syntax() const { return syntax_; }
  bool is_rust() const { return syntax_ != RegexSyntax::kOniguruma; }
  // Under (?i), Rust adds the other cases to a class such as \P{Lu} before it negates it.
  void fold_before_negating(bool folds) { folds_ = folds; }
  // The characters of \w and \b.
  CodeSet word_characters(bool in_bracket) const;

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
  bool sees_set_operator() const;
  CodeSet negated(const CodeSet& members) const;

  std::string_view regex_;
  RegexSyntax syntax_;
  size_t position_ = 0;
  int depth_ = 0;
  bool folds_ = false;
};

}  // namespace hotops::tokenizer
