#include "core/tokenizer/regex/translate.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "core/tokenizer/regex/caseless.h"
#include "core/tokenizer/regex/pcre2_class.h"
#include "core/tokenizer/regex/regex_reader.h"
#include "core/tokenizer/unicode/properties.h"
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {
namespace {

// PCRE2 refuses compiled patterns over 64 kB. These limits bound the work done before that.
constexpr size_t kMaxRegexBytes = size_t{1} << 15;
constexpr size_t kMaxTranslationBytes = size_t{1} << 18;
constexpr size_t kMaxQuantifiers = 4;

struct Options {
  bool ignores_case = false;
  bool dot_takes_newline = false;
  bool ignores_spaces = false;
  bool looks_behind = false;
  bool anchors_lines = true;
  // In fancy-regex, bare options leak out of most kinds of group.
  bool confines_options = true;
};

// An unbounded repeat of one character, such as \s+, at the start of one of a part's alternatives.
struct LeadingRun {
  size_t position;  // Offset in Part::regex.
  std::string character;
};

// A translated part of the regex: PCRE2 syntax, followed by case-insensitive characters that aren't
// translated yet. Those wait for their neighbours, since several may fold to one character (ss).
struct Part {
  std::string regex;
  bool can_be_empty = false;
  std::u32string caseless{};
  bool is_one_character = false;
  std::vector<LeadingRun> leading_runs{};

  // Copies the leading runs of `inner`, which is written at `position` in this part.
  void adopt_runs(const Part& inner, size_t position) {
    for (const LeadingRun& run : inner.leading_runs) {
      leading_runs.push_back({position + run.position, run.character});
    }
  }

  std::string written(Options options) const {
    return regex + caseless_string(caseless, options.looks_behind);
  }
};

struct Quantifier {
  std::string regex;
  bool allows_none;
  // Whether it has a bound above 1.
  bool counts = false;
  bool is_unbounded = false;
};

Part one_character(std::string regex) {
  return {.regex = std::move(regex), .is_one_character = true};
}

// A match that failed at the start of a run also fails inside it, and retrying at each position
// takes quadratic time. So only let a leading run begin where the search or the run itself begins.
std::string without_retries(std::string regex, const std::vector<LeadingRun>& runs) {
  for (auto run = runs.rbegin(); run != runs.rend(); ++run) {
    regex.insert(run->position, "(?!(?!\\G)(?<=" + run->character + "))");
  }
  return regex;
}

std::optional<uint32_t> parse_count(std::string_view digits) {
  uint32_t count = UINT32_MAX;
  const char* stop = std::from_chars(digits.data(), digits.data() + digits.size(), count).ptr;
  if (digits.empty() || stop != digits.data() + digits.size()) return std::nullopt;
  return count;
}

Quantifier between(uint32_t least, std::optional<uint32_t> most, const char* mode) {
  const std::string bounds = std::to_string(least) + "," + (most ? std::to_string(*most) : "");
  return {"{" + bounds + "}" + mode, least == 0, most.value_or(least) > 1, !most};
}

bool is_blank(char byte) { return std::string_view(" \t\n\r\f").find(byte) != std::string::npos; }

std::string word_boundary(const std::string& word, bool is_negated) {
  const std::string before_word = "(?=" + word + ")";
  const std::string before_other = "(?!" + word + ")";
  return "(?:(?<=" + word + ")" + (is_negated ? before_word : before_other) + "|(?<!" + word + ")" +
         (is_negated ? before_other : before_word) + ")";
}

class Translator {
 public:
  Translator(std::string_view regex, RegexSyntax syntax) : reader_(regex, syntax) {}

  std::string translate() {
    const Part all = alternatives({.anchors_lines = reader_.syntax() != RegexSyntax::kRust});
    if (!reader_.at_end()) reader_.fail("a ) closes no group");
    if (has_references_ && has_named_groups_) {
      reader_.unsupported("a numbered reference beside named groups");
    }
    std::string regex = all.written({});
    if (has_groups_ && !has_references_) regex = without_retries(regex, all.leading_runs);
    // With groups, two optimizations of PCRE2 10.42 give wrong matches, so turn them off. Regexes
    // without groups keep them, and they avoid the quadratic retries there.
    const std::string start = has_groups_ ? "(*NO_START_OPT)(*NO_AUTO_POSSESS)" : "";
    // Capturing takes time, and only references need it.
    return start + (has_references_ ? "" : "(?n)") + regex;
  }

 private:
  Part alternatives(Options options) {
    const RegexReader::Nesting nesting(reader_);
    Part all = sequence(options);
    while (reader_.take("|")) {
      const Part next = sequence(options);
      write_caseless(all, options);
      append(all.regex, "|");
      all.adopt_runs(next, all.regex.size());
      append(all.regex, next.written(options));
      all.can_be_empty |= next.can_be_empty;
    }
    return all;
  }

  // In Rust's syntax, bare options such as (?i) change `options` for the later alternatives too.
  Part sequence(Options& options) {
    Part all{.regex = "", .can_be_empty = true};
    for (skip_comments(options); !reader_.at_end() && !reader_.sees("|") && !reader_.sees(")");) {
      if (reader_.is_rust() && take_bare_options(options)) {
        skip_comments(options);
        continue;
      }
      const Part next = quantified(item(options), options);
      if (!next.regex.empty()) write_caseless(all, options);
      if (all.regex.empty()) all.adopt_runs(next, 0);
      append(all.regex, next.regex);
      all.caseless += next.caseless;
      all.can_be_empty &= next.can_be_empty;
    }
    return all;
  }

  Part quantified(Part part, Options options) {
    has_groups_ |= part.regex.starts_with("(?:") || part.regex.starts_with("(?>");
    for (size_t count = 0;; ++count) {
      skip_comments(options);
      const std::optional<Quantifier> repeat = quantifier();
      if (!repeat) return part;
      if (count == kMaxQuantifiers) reader_.fail("too many quantifiers in a row");
      // Whether an empty iteration ends such a loop depends on how Oniguruma compiles it.
      if (repeat->counts && part.can_be_empty) {
        reader_.unsupported("a counted repeat of what can match nothing");
      }
      const bool needs_group = count > 0 || part.caseless.size() > 1;
      const std::string regex = part.written(options);
      const bool is_run = part.is_one_character && repeat->is_unbounded;
      part = {(needs_group ? "(?:" + regex + ")" : regex) + repeat->regex,
              part.can_be_empty || repeat->allows_none};
      if (is_run) part.leading_runs.push_back({0, regex});
      has_groups_ |= needs_group;
    }
  }

  std::optional<Quantifier> quantifier() {
    for (const char* each : {"??", "?+", "?", "*?", "*+", "*", "+?", "++", "+"}) {
      if (reader_.take(each)) return Quantifier{each, each[0] != '+', false, each[0] != '?'};
    }
    return interval();
  }

  // Parses {n,m} as Oniguruma does. A brace that opens no interval is a literal. A + after an
  // interval, or a ? after {n}, is another quantifier. Descending bounds make it possessive.
  std::optional<Quantifier> interval() {
    if (!reader_.sees("{")) return std::nullopt;
    const std::string_view rest = reader_.rest().substr(1);
    const std::string_view inside = rest.substr(0, rest.find_first_not_of("0123456789,"));
    if (!rest.substr(inside.size()).starts_with('}')) return std::nullopt;
    const size_t comma = inside.find(',');
    const bool is_range = comma != std::string_view::npos;
    const std::optional<uint32_t> low = parse_count(inside.substr(0, comma));
    const std::optional<uint32_t> high = is_range ? parse_count(inside.substr(comma + 1)) : low;
    if (!high && !(low && comma + 1 == inside.size())) return std::nullopt;
    reader_.skip(inside.size() + 2);
    if (reader_.is_rust()) {
      const bool is_possessive = reader_.syntax() == RegexSyntax::kRust && reader_.take("+");
      return between(low.value_or(0), high, is_possessive ? "+" : reader_.take("?") ? "?" : "");
    }
    if (low && high && *low > *high) return between(*high, low, "+");
    return between(low.value_or(0), high, is_range && reader_.take("?") ? "?" : "");
  }

  // Returns either one PCRE2 item, which a quantifier may follow, or only case-insensitive
  // characters.
  Part item(Options options) {
    if (quantifier()) reader_.fail("a quantifier has nothing to repeat");
    if (reader_.take("(")) return group(options);
    reader_.fold_before_negating(reader_.is_rust() && options.ignores_case);
    if (reader_.take("[")) {
      const auto [members, is_negated] = reader_.take_bracket();
      if (reader_.is_rust()) return rust_class(members, is_negated, options);
      if (options.ignores_case) return {caseless_bracket(members, is_negated)};
      return one_character(pcre2_class(is_negated ? ~members : members));
    }
    if (auto regex = anchor(options)) return {std::move(*regex), true};
    if (reader_.take("\\R")) return {R"((?>\r\n|[\n-\r\x{85}\x{2028}\x{2029}]))"};
    if (reader_.take("\\O") || (options.dot_takes_newline && reader_.take("."))) {
      return one_character(pcre2_class(~CodeSet()));
    }
    if (reader_.take("\\N") || reader_.take(".")) return one_character("[^\\n]");
    if (const auto members = reader_.take_class_escape(false)) {
      if (reader_.is_rust()) return rust_class(*members, false, options);
      return one_character(pcre2_class(*members));
    }
    if (auto regex = back_reference(options)) return {std::move(*regex), true};
    const char32_t code = reader_.take_literal();
    if (reader_.is_rust()) return rust_class(CodeSet::of(code), false, options);
    if (options.ignores_case) return {.regex = "", .caseless = {code}};
    return one_character(pcre2_class(CodeSet::of(code)));
  }

  // Rust folds the case of every class, but never one character to several.
  static Part rust_class(CodeSet members, bool is_negated, Options options) {
    if (options.ignores_case) members = properties::with_all_cases(members);
    return one_character(pcre2_class(is_negated ? ~members : members));
  }

  std::optional<std::string> anchor(Options options) {
    const auto word = [&] { return pcre2_class(reader_.word_characters(false)); };
    if (reader_.is_rust()) {
      // Only in Rust's own syntax does a line start after a text's last line break.
      const char* line_start = reader_.syntax() == RegexSyntax::kRust ? "(?<![^\\n])" : "^";
      if (reader_.take("^")) return options.anchors_lines ? line_start : "\\A";
      if (reader_.take("$")) return options.anchors_lines ? "$" : "\\z";
      if (reader_.take("\\Z")) return "(?=\\n*+\\z)";
      if (reader_.sees("\\b{")) reader_.unsupported("\\b{");
    }
    if (reader_.syntax() == RegexSyntax::kRust) {
      if (reader_.take("\\<")) return "(?:(?<!" + word() + ")(?=" + word() + "))";
      if (reader_.take("\\>")) return "(?:(?<=" + word() + ")(?!" + word() + "))";
    }
    for (const char* each : {"^", "$", "\\A", "\\Z", "\\z", "\\G"}) {
      if (reader_.take(each)) return each;
    }
    if (reader_.take("\\b")) return word_boundary(word(), false);
    if (reader_.take("\\B")) return word_boundary(word(), true);
    return std::nullopt;
  }

  std::optional<std::string> back_reference(Options options) {
    if (!reader_.sees("\\") || reader_.sees("\\0")) return std::nullopt;
    const std::string_view rest = reader_.rest().substr(1);
    const std::string_view digits = rest.substr(0, rest.find_first_not_of("0123456789"));
    const std::optional<uint32_t> number = parse_count(digits);
    if (!number) return std::nullopt;
    const std::string name = std::string("\\").append(digits);
    if (*number > is_closed_.size() || !is_closed_[*number - 1]) {
      reader_.unsupported(name + " without such a group before it");
    }
    if (options.ignores_case) reader_.unsupported(name + " under (?i)");
    reader_.skip(name.size());
    has_references_ = true;
    return "\\g{" + std::to_string(*number) + "}";
  }

  Part group(Options options) {
    options.confines_options = reader_.sees("?:");
    for (const std::string kind : {"?=", "?!", "?<=", "?<!"}) {
      if (!reader_.take(kind)) continue;
      options.looks_behind |= kind[1] == '<';
      return {enclose("(" + kind, closed(options), options).regex, true};
    }
    has_groups_ = true;
    if (reader_.sees("*")) reader_.unsupported("the callout (*");
    if (reader_.take("?>")) return enclose("(?>", closed(options), options);
    if (reader_.take("?:")) {
      Part inside = closed(options);
      const bool is_only_caseless = inside.regex.empty() && !inside.caseless.empty();
      return is_only_caseless ? std::move(inside) : enclose("(?:", inside, options);
    }
    const bool is_angled = reader_.take("?<") || (reader_.is_rust() && reader_.take("?P<"));
    if (is_angled || reader_.take("?'")) {
      reader_.take_through(is_angled ? '>' : '\'');
      has_named_groups_ = true;
      return enclose("(?:", closed(options), options);
    }
    if (reader_.take("?")) return group_with_options(options);
    const size_t index = is_closed_.size();
    is_closed_.push_back(false);
    const Part inside = closed(options);
    is_closed_[index] = true;
    return enclose("(", inside, options);
  }

  Part group_with_options(Options options) {
    if (take_options(options) == ':') return enclose("(?:", closed(options), options);
    // In Oniguruma, bare options group all that follows them: a(?i)b|c is a(?i:b|c).
    return enclose("(?:", alternatives(options), options);
  }

  bool take_bare_options(Options& options) {
    const std::string_view rest = reader_.rest();
    const size_t end = rest.find_first_not_of("imsx-", 2);
    if (!rest.starts_with("(?") || end == rest.npos || rest[end] != ')') return false;
    if (!options.confines_options) reader_.unsupported("an option in a group other than (?:");
    reader_.skip(2);
    take_options(options);
    return true;
  }

  // Returns the : or ) that ends them.
  char32_t take_options(Options& options) {
    for (bool turns_on = true;;) {
      const char32_t letter = reader_.take_code();
      if (letter == ':' || letter == ')') return letter;
      if (letter == '-') {
        turns_on = false;
      } else if (letter == 'i') {
        options.ignores_case = turns_on;
      } else if (letter == (reader_.is_rust() ? U's' : U'm')) {
        options.dot_takes_newline = turns_on;
      } else if (letter == 'm') {
        options.anchors_lines = turns_on;
      } else if (letter == 'x') {
        options.ignores_spaces = turns_on;
      } else {
        reader_.unsupported("(?" + to_utf8({&letter, 1}));
      }
    }
  }

  // Parses the inside of a group and its closing parenthesis.
  Part closed(Options options) {
    Part inside = alternatives(options);
    if (!reader_.take(")")) reader_.fail("a ) is missing");
    return inside;
  }

  static Part enclose(const std::string& opener, const Part& inside, Options options) {
    Part group{opener + inside.written(options) + ")", inside.can_be_empty};
    // An atomic group commits to a branch even if the whole then fails, so none may be skipped.
    if (opener != "(?>") group.adopt_runs(inside, opener.size());
    return group;
  }

  void skip_comments(Options options) {
    while (!reader_.at_end()) {
      if (reader_.take("(?#")) {
        while (!reader_.take(")")) {
          reader_.take("\\");
          reader_.take_code();
        }
      } else if (options.ignores_spaces && reader_.take("#")) {
        reader_.skip(std::min(reader_.rest().find('\n'), reader_.rest().size()));
      } else if (options.ignores_spaces && is_blank(reader_.rest()[0])) {
        reader_.skip(1);
      } else {
        return;
      }
    }
  }

  void write_caseless(Part& part, Options options) const {
    append(part.regex, caseless_string(std::exchange(part.caseless, {}), options.looks_behind));
  }

  void append(std::string& regex, std::string_view more) const {
    if (regex.size() + more.size() > kMaxTranslationBytes) reader_.fail("the regex is too large");
    regex += more;
  }

  RegexReader reader_;
  // For each capturing group so far, whether its closing parenthesis has been read.
  std::vector<bool> is_closed_;
  // Whether there are groups other than look-arounds.
  bool has_groups_ = false;
  bool has_references_ = false;
  bool has_named_groups_ = false;
};

}  // namespace

std::string translate_to_pcre2(std::string_view regex, RegexSyntax syntax) {
  if (regex.size() > kMaxRegexBytes) throw std::invalid_argument("the regex is too large");
  return Translator(regex, syntax).translate();
}

}  // namespace hotops::tokenizer
