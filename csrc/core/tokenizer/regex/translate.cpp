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
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {
namespace {

// PCRE2 compiles to at most 64 kB anyway. These bound the work done before it says so.
constexpr size_t kLongestRegex = size_t{1} << 16;
constexpr size_t kLongestTranslation = size_t{1} << 20;
constexpr size_t kMostQuantifiers = 4;

struct Options {
  bool ignores_case = false;
  bool dot_takes_newline = false;
  bool ignores_spaces = false;
  bool looks_behind = false;
};

// One item of a sequence: either PCRE2 that a quantifier may follow, or a caseless character.
// Those are written a run at a time, since together they may equal one character.
struct Item {
  std::string regex;
  std::optional<char32_t> caseless{};
};

std::optional<uint32_t> parse_count(std::string_view digits) {
  uint32_t count = UINT32_MAX;
  const char* end = digits.data() + digits.size();
  if (digits.empty() || std::from_chars(digits.data(), end, count).ptr != end) return std::nullopt;
  return count;
}

bool is_blank(char byte) { return std::string_view(" \t\n\r\f").find(byte) != std::string::npos; }

std::string word_boundary(bool is_negated) {
  const std::string word = pcre2_class(bare_word_characters());
  const std::string before_word = "(?=" + word + ")";
  const std::string before_other = "(?!" + word + ")";
  return "(?:(?<=" + word + ")" + (is_negated ? before_word : before_other) + "|(?<!" + word + ")" +
         (is_negated ? before_other : before_word) + ")";
}

class Translator {
 public:
  explicit Translator(std::string_view regex) : reader_(regex) {}

  std::string translate() {
    std::string regex = alternatives({});
    if (!reader_.at_end()) reader_.fail("a ) closes no group");
    if (has_references_ && has_named_groups_) {
      reader_.unsupported("a numbered reference beside named groups");
    }
    // Capturing takes time, and only references need it.
    return has_references_ ? regex : "(?n)" + regex;
  }

 private:
  std::string alternatives(Options options) {
    const RegexReader::Nesting nesting(reader_);
    std::string regex = sequence(options);
    while (reader_.take("|")) append(regex, "|" + sequence(options));
    return regex;
  }

  std::string sequence(Options options) {
    std::string regex;
    std::u32string caseless_run;
    const auto end_run = [&] {
      append(regex, caseless_string(std::exchange(caseless_run, {}), options.looks_behind));
    };
    for (skip_comments(options); !reader_.at_end() && !reader_.sees("|") && !reader_.sees(")");) {
      const Item next = quantified(item(options), options);
      if (next.caseless) {
        caseless_run.push_back(*next.caseless);
      } else {
        end_run();
        append(regex, next.regex);
      }
    }
    end_run();
    return regex;
  }

  Item quantified(Item item, Options options) {
    for (size_t count = 0;; ++count) {
      skip_comments(options);
      const std::optional<std::string> repeat = quantifier();
      if (!repeat) return item;
      if (count == kMostQuantifiers) reader_.fail("too many quantifiers in a row");
      if (item.caseless) item = {caseless_string({&*item.caseless, 1}, options.looks_behind)};
      item.regex = (count == 0 ? item.regex : "(?:" + item.regex + ")") + *repeat;
    }
  }

  std::optional<std::string> quantifier() {
    for (const char* each : {"??", "?+", "?", "*?", "*+", "*", "+?", "++", "+"}) {
      if (reader_.take(each)) return each;
    }
    return interval();
  }

  // A brace that opens no interval is a literal. A + after an interval, or a ? after {n}, is a
  // further quantifier; bounds in falling order make it possessive.
  std::optional<std::string> interval() {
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

    const auto braces = [](uint32_t least, std::optional<uint32_t> most) {
      return "{" + std::to_string(least) + "," + (most ? std::to_string(*most) : "") + "}";
    };
    if (low && high && *low > *high) return braces(*high, low) + "+";
    return braces(low.value_or(0), high) + (is_range && reader_.take("?") ? "?" : "");
  }

  Item item(Options options) {
    if (quantifier()) reader_.fail("a quantifier has nothing to repeat");
    if (reader_.take("(")) return {group(options)};
    if (reader_.take("[")) {
      const auto [members, is_negated] = reader_.take_bracket();
      if (options.ignores_case) return {caseless_bracket(members, is_negated)};
      return {pcre2_class(is_negated ? ~members : members)};
    }
    for (const char* anchor : {"^", "$", "\\A", "\\Z", "\\z", "\\G"}) {
      if (reader_.take(anchor)) return {anchor};
    }
    if (reader_.take("\\b")) return {word_boundary(false)};
    if (reader_.take("\\B")) return {word_boundary(true)};
    if (reader_.take("\\R")) return {R"((?>\r\n|[\n-\r\x{85}\x{2028}\x{2029}]))"};
    if (reader_.take("\\O") || (options.dot_takes_newline && reader_.take("."))) {
      return {pcre2_class(~CodeSet())};
    }
    if (reader_.take("\\N") || reader_.take(".")) return {"[^\\n]"};
    if (const auto members = reader_.take_class_escape(false)) return {pcre2_class(*members)};
    if (auto regex = back_reference(options)) return {std::move(*regex)};
    const char32_t code = reader_.take_literal();
    return options.ignores_case ? Item{"", code} : Item{pcre2_class(CodeSet::of(code))};
  }

  std::optional<std::string> back_reference(Options options) {
    if (!reader_.sees("\\") || reader_.sees("\\0")) return std::nullopt;
    const std::string_view rest = reader_.rest().substr(1);
    const std::string_view digits = rest.substr(0, rest.find_first_not_of("0123456789"));
    const std::optional<uint32_t> number = parse_count(digits);
    if (!number) return std::nullopt;
    const std::string name = "\\" + std::string(digits);
    if (*number > is_closed_.size() || !is_closed_[*number - 1]) {
      reader_.unsupported(name + " without such a group before it");
    }
    if (options.ignores_case) reader_.unsupported(name + " under (?i)");
    reader_.skip(name.size());
    has_references_ = true;
    return "\\g{" + std::to_string(*number) + "}";
  }

  std::string group(Options options) {
    if (reader_.sees("*")) reader_.unsupported("the callout (*");
    if (!reader_.take("?")) {
      const size_t index = is_closed_.size();
      is_closed_.push_back(false);
      std::string regex = enclosed("(", options);
      is_closed_[index] = true;
      return regex;
    }
    for (const std::string kind : {":", "=", "!", ">", "<=", "<!"}) {
      if (!reader_.take(kind)) continue;
      options.looks_behind |= kind[0] == '<';
      return enclosed("(?" + kind, options);
    }
    if (const bool is_angled = reader_.take("<"); is_angled || reader_.take("'")) {
      reader_.take_through(is_angled ? '>' : '\'');
      has_named_groups_ = true;
      return enclosed("(?:", options);
    }
    for (bool turns_on = true;;) {
      const char32_t letter = reader_.take_code();
      switch (letter) {
        case '-': turns_on = false; break;
        case 'i': options.ignores_case = turns_on; break;
        case 'm': options.dot_takes_newline = turns_on; break;
        case 'x': options.ignores_spaces = turns_on; break;
        case ':': return enclosed("(?:", options);
        // Bare options group all that follows them: a(?i)b|c is a(?i:b|c).
        case ')': return "(?:" + alternatives(options) + ")";
        default: reader_.unsupported("(?" + to_utf8({&letter, 1}));
      }
    }
  }

  std::string enclosed(const std::string& opener, Options options) {
    const std::string inside = alternatives(options);
    if (!reader_.take(")")) reader_.fail("a ) is missing");
    return opener + inside + ")";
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

  void append(std::string& regex, std::string_view more) const {
    if (regex.size() + more.size() > kLongestTranslation) reader_.fail("the regex is too large");
    regex += more;
  }

  RegexReader reader_;
  // For each capturing group so far.
  std::vector<bool> is_closed_;
  bool has_references_ = false;
  bool has_named_groups_ = false;
};

}  // namespace

std::string translate_to_pcre2(std::string_view regex) {
  if (regex.size() > kLongestRegex) throw std::invalid_argument("the regex is too large");
  return Translator(regex).translate();
}

}  // namespace hotops::tokenizer
