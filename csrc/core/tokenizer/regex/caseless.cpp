#include "core/tokenizer/regex/caseless.h"

#include <algorithm>

#include "core/tokenizer/regex/pcre2_class.h"
#include "core/tokenizer/unicode/properties.h"

namespace hotops::tokenizer {
namespace {

CodeSet cases_of(char32_t code) { return properties::with_all_cases(CodeSet::of(code)); }

std::string one_by_one(std::u32string_view codes) {
  std::string regex;
  for (const char32_t code : codes) regex += pcre2_class(cases_of(code));
  return regex;
}

// Matches a multi-character case folding, or any single character that folds to it.
std::string folded_or_not(std::u32string_view folded) {
  CodeSet singles;
  for (const auto& fold : properties::long_folds()) {
    if (fold.folded == folded) singles = singles | cases_of(fold.code);
  }
  return "(?:" + one_by_one(folded) + "|" + pcre2_class(singles) + ")";
}

struct FoldMatch {
  std::u32string_view folded;
  size_t length = 0;
};

// The multi-character folding of the first character or, failing that, the longest such folding
// that `codes` starts with.
FoldMatch leading_fold(std::u32string_view codes) {
  constexpr size_t kLongestFold = 3;
  std::vector<CodeSet> cases;
  for (const char32_t code : codes.substr(0, kLongestFold)) cases.push_back(cases_of(code));
  FoldMatch longest;
  for (const auto& [code, folded] : properties::long_folds()) {
    if (code == codes[0]) return {folded, 1};
    if (folded.size() <= cases.size() &&
        std::equal(folded.begin(), folded.end(), cases.begin(),
                   [](char32_t part, const CodeSet& set) { return set.contains(part); })) {
      longest = {folded, folded.size()};
    }
  }
  return longest;
}

}  // namespace

std::string caseless_string(std::u32string_view codes, bool looks_behind) {
  if (looks_behind) return one_by_one(codes);
  std::string regex;
  while (!codes.empty()) {
    const auto [folded, length] = leading_fold(codes);
    regex += length == 0 ? one_by_one(codes.substr(0, 1)) : folded_or_not(folded);
    codes.remove_prefix(std::max<size_t>(length, 1));
  }
  return regex;
}

std::string caseless_bracket(const CodeSet& members, bool is_negated) {
  const CodeSet all = properties::with_all_cases(members);
  if (is_negated) return pcre2_class(~all);
  std::string foldings;
  std::u32string_view last;
  for (const auto& [code, folded] : properties::long_folds()) {
    if (folded == last || !members.contains(code)) continue;
    foldings.append("|").append(one_by_one(folded));
    last = folded;
  }
  return foldings.empty() ? pcre2_class(all) : "(?:" + pcre2_class(all) + foldings + ")";
}

}  // namespace hotops::tokenizer
