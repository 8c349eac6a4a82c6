#include "core/tokenizer/unicode/properties.h"

#include <algorithm>
#include <array>
#include <string>

namespace hotops::tokenizer::properties {
namespace {

using Range = CodeRange;

struct NamedRanges {
  std::string_view name;
  std::span<const Range> ranges;
};

struct CasePair {
  char32_t code;
  char32_t other;
};

struct ScriptRange {
  char32_t first;
  char32_t last;
  uint8_t script;
};

#include "core/tokenizer/unicode/property_tables.inc"

struct Union {
  std::string_view name;
  std::array<std::string_view, 7> parts;
};

// clang-format off
constexpr Union kUnions[] = {
    {"lc", {"lu", "ll", "lt"}}, {"l", {"lc", "lm", "lo"}}, {"m", {"mn", "mc", "me"}},
    {"n", {"nd", "nl", "no"}}, {"p", {"pc", "pd", "ps", "pe", "pi", "pf", "po"}},
    {"s", {"sm", "sc", "sk", "so"}}, {"z", {"zs", "zl", "zp"}}, {"c", {"cc", "cf", "co", "cn"}},
    {"cs", {}}, {"any", {"assigned", "cn"}}, {"assigned", {"graph", "z", "cc"}},

    {"upper", {"lu", "otheruppercase"}}, {"lower", {"ll", "otherlowercase"}},
    {"cased", {"upper", "lower", "lt"}}, {"alpha", {"cased", "lm", "lo", "nl", "otheralphabetic"}},
    {"alnum", {"alpha", "nd"}}, {"word", {"alnum", "m", "pc"}}, {"digit", {"nd"}},
    {"punct", {"p"}}, {"posixpunct", {"p", "s"}}, {"cntrl", {"cc"}},
    {"graph", {"l", "m", "n", "p", "s", "cf", "co"}}, {"print", {"graph", "zs"}},
    {"alphabetic", {"alpha"}}, {"uppercase", {"upper"}}, {"lowercase", {"lower"}},
    {"whitespace", {"space"}}, {"asciihexdigit", {"xdigit"}},

    {"letter", {"l"}}, {"casedletter", {"lc"}}, {"uppercaseletter", {"lu"}},
    {"lowercaseletter", {"ll"}}, {"titlecaseletter", {"lt"}}, {"modifierletter", {"lm"}},
    {"otherletter", {"lo"}}, {"mark", {"m"}}, {"combiningmark", {"m"}}, {"nonspacingmark", {"mn"}},
    {"spacingmark", {"mc"}}, {"enclosingmark", {"me"}}, {"number", {"n"}},
    {"decimalnumber", {"nd"}}, {"letternumber", {"nl"}}, {"othernumber", {"no"}},
    {"punctuation", {"p"}}, {"connectorpunctuation", {"pc"}}, {"dashpunctuation", {"pd"}},
    {"openpunctuation", {"ps"}}, {"closepunctuation", {"pe"}}, {"initialpunctuation", {"pi"}},
    {"finalpunctuation", {"pf"}}, {"otherpunctuation", {"po"}}, {"symbol", {"s"}},
    {"mathsymbol", {"sm"}}, {"currencysymbol", {"sc"}}, {"modifiersymbol", {"sk"}},
    {"othersymbol", {"so"}}, {"separator", {"z"}}, {"spaceseparator", {"zs"}},
    {"lineseparator", {"zl"}}, {"paragraphseparator", {"zp"}}, {"other", {"c"}},
    {"control", {"cc"}}, {"format", {"cf"}}, {"privateuse", {"co"}}, {"unassigned", {"cn"}},
    {"surrogate", {}},

    {"arab", {"arabic"}}, {"cyrl", {"cyrillic"}}, {"deva", {"devanagari"}}, {"grek", {"greek"}},
    {"hang", {"hangul"}}, {"hani", {"han"}}, {"hebr", {"hebrew"}}, {"hira", {"hiragana"}},
    {"kana", {"katakana"}}, {"latn", {"latin"}},
};
// clang-format on

std::optional<CodeSet> with_key(std::string_view key) {
  for (const auto& [name, ranges] : kProperties) {
    if (name == key) return CodeSet({ranges.begin(), ranges.end()});
  }
  for (const auto& [name, parts] : kUnions) {
    if (name != key) continue;
    CodeSet all;
    for (const std::string_view part : parts) {
      if (!part.empty()) all = all | with_key(part).value();
    }
    return all;
  }
  return std::nullopt;
}

}  // namespace

std::optional<CodeSet> named(std::string_view name) {
  std::string key;
  for (const char each : name) {
    if (each == ' ' || each == '-' || each == '_') continue;
    key.push_back(each >= 'A' && each <= 'Z' ? each - 'A' + 'a' : each);
  }
  return with_key(key);
}

CodeSet with_all_cases(const CodeSet& set) {
  std::vector<CodeRange> others;
  const CasePair* pair = kCasePairs;
  for (const CodeRange& range : set.ranges()) {
    pair = std::partition_point(pair, std::end(kCasePairs),
                                [&](const CasePair& each) { return each.code < range.first; });
    for (; pair != std::end(kCasePairs) && pair->code <= range.last; ++pair) {
      others.push_back({pair->other, pair->other});
    }
  }
  return set | CodeSet(std::move(others));
}

std::span<const LongFold> long_folds() { return kLongFolds; }

CodeBitmap::CodeBitmap(std::span<const CodeRange> ranges) : bits_(ranges.back().last / 64 + 1) {
  for (const auto [first, last] : ranges) {
    for (char32_t code = first; code <= last; ++code) bits_[code / 64] |= uint64_t{1} << code % 64;
  }
}

const CodeBitmap& spaces() {
  static const CodeBitmap members(kSpace);
  return members;
}

const CodeBitmap& word_characters() {
  static const CodeBitmap members(kWordCharacters);
  return members;
}

const CodeBitmap& punctuation_marks() {
  static const CodeBitmap members(kPunctuationMarks);
  return members;
}

const CodeBitmap& numerals() {
  static const CodeBitmap members(kNumerals);
  return members;
}

std::span<const uint8_t> scripts() {
  static const std::vector<uint8_t> table = [] {
    std::vector<uint8_t> all(std::rbegin(kScriptRanges)->last + 1, kAnyScript);
    for (const auto [first, last, script] : kScriptRanges) {
      std::fill_n(&all[first], last - first + 1, script);
    }
    return all;
  }();
  return table;
}

}  // namespace hotops::tokenizer::properties
