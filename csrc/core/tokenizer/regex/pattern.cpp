#include "core/tokenizer/regex/pattern.h"

#include <cstring>
#include <stdexcept>
#include <string>

#include "core/tokenizer/loader/json_field.h"
#include "core/tokenizer/regex/pcre2_pattern.h"
#include "core/tokenizer/regex/translate.h"

namespace hotops::tokenizer {
namespace {

class StringPattern final : public Pattern {
 public:
  explicit StringPattern(std::string needle) : needle_(std::move(needle)) {}

  void for_each_match(std::string_view text, FunctionRef<void(Span)> found) const override {
    for (size_t from = 0; text.size() - from >= needle_.size();) {
      // Unlike string_view::find, glibc's memmem takes linear time on any input.
      const auto* match = static_cast<const char*>(
          memmem(text.data() + from, text.size() - from, needle_.data(), needle_.size()));
      if (match == nullptr) return;
      const size_t begin = match - text.data();
      from = begin + needle_.size();
      found({begin, from});
    }
  }

 private:
  std::string needle_;
};

RegexSyntax syntax_of(const JsonField& regex) {
  if (!regex.json().is_object()) return RegexSyntax::kOniguruma;
  const JsonField syntax = regex["syntax"];
  if (syntax.string() == "fancy_regex") return RegexSyntax::kRust;
  if (syntax.string() == "oniguruma") return RegexSyntax::kRustAsOniguruma;
  syntax.unsupported();
}

}  // namespace

JsonField regex_source(const JsonField& regex) {
  if (!regex.json().is_object()) return regex;
  syntax_of(regex);  // Refuses an unknown one.
  return regex["pattern"];
}

std::shared_ptr<const Pattern> read_pattern(const JsonField& field) {
  if (field["String"].is_null() == field["Regex"].is_null()) {
    field.fail("expected either a String or a Regex");
  }
  const bool is_regex = field["String"].is_null();
  const JsonField source = is_regex ? regex_source(field["Regex"]) : field["String"];
  const std::string& text = source.string();
  // An empty string matches around each character, as an empty regex does.
  if (!is_regex && !text.empty()) return std::make_shared<StringPattern>(text);
  const RegexSyntax syntax = syntax_of(field["Regex"]);
  try {
    return compile_pcre2(translate_to_pcre2(text, syntax), "the regex " + text);
  } catch (const std::invalid_argument& error) {
    source.fail(error.what());
  }
}

}  // namespace hotops::tokenizer
