// PCRE2 tests a class's ranges one by one, but looks up a general category in a table. So a large
// set is written as the categories that it fully contains, plus ranges for the rest.
#include "core/tokenizer/regex/pcre2_class.h"

#include <array>
#include <charconv>
#include <map>

#include "core/tokenizer/regex/pcre2_pattern.h"

namespace hotops::tokenizer {
namespace {

constexpr size_t kFewRanges = 32;
constexpr size_t kShortClassBytes = 2048;

constexpr std::string_view kCategories[] = {
    "Cn", "Co", "Lo", "Lu", "Ll", "Lt", "Lm", "Mn", "Mc", "Me", "Nd", "Nl", "No", "Pc", "Pd",
    "Ps", "Pe", "Pi", "Pf", "Po", "Sm", "Sc", "Sk", "So", "Zs", "Zl", "Zp", "Cc", "Cf"};

std::string property_escape(std::string_view name) { return "\\p{" + std::string(name) + "}"; }

// Finds each category's members by matching every code point with the linked PCRE2. In the map's
// order, a major category such as L comes before its subcategories.
std::map<std::string_view, CodeSet> probe_categories() {
  std::string any_run;
  std::vector<std::shared_ptr<const Pattern>> patterns;
  for (const std::string_view name : kCategories) {
    if (!any_run.empty()) any_run += '|';
    any_run += property_escape(name) + "++";
    patterns.push_back(compile_pcre2(property_escape(name), "a category"));
  }
  const auto runs = compile_pcre2(any_run, "a category");

  std::map<std::string_view, std::vector<CodeRange>> ranges;
  const auto classify = [&](std::string_view run) {
    size_t first_end = 0;
    const CodeRange range{read_utf8(run, first_end), character_around(run, run.size() - 1)};
    bool is_found = false;
    for (size_t i = 0; i < patterns.size() && !is_found; ++i) {
      patterns[i]->for_each_match(run.substr(0, first_end), [&](Span) {
        is_found = true;
        ranges[kCategories[i]].push_back(range);
        ranges[kCategories[i].substr(0, 1)].push_back(range);
      });
    }
  };
  constexpr char32_t kBlock = 0x800;  // The surrogates fill exactly one.
  std::array<char, 4 * kBlock> bytes{};
  for (char32_t first = 0; first <= kLastCode; first += kBlock) {
    if (first == 0xD800) continue;
    char* end = bytes.data();
    for (char32_t code = first; code < first + kBlock; ++code) end = write_utf8(code, end);
    const std::string_view text(bytes.data(), end);
    runs->for_each_match(text,
                         [&](Span run) { classify(text.substr(run.begin, run.end - run.begin)); });
  }

  std::map<std::string_view, CodeSet> categories;
  for (auto& [name, members] : ranges) categories.emplace(name, CodeSet(std::move(members)));
  return categories;
}

std::string escape(char32_t code) {
  std::array<char, 8> digits{};
  char* end = std::to_chars(digits.data(), digits.data() + digits.size(), uint32_t{code}, 16).ptr;
  return "\\x{" + std::string(digits.data(), end) + "}";
}

std::string list_ranges(const CodeSet& set) {
  std::string list;
  for (const auto [first, last] : set.ranges()) {
    list += first == last ? escape(first) : escape(first) + "-" + escape(last);
  }
  return list;
}

struct Listing {
  std::string members;
  // Code points that the listed categories include but the set doesn't.
  CodeSet excess;
};

// With `allows_excess`, a category is also listed if it saves many more ranges than it costs.
Listing list_members(const CodeSet& set, bool allows_excess) {
  if (set.ranges().size() <= kFewRanges) return {list_ranges(set), {}};
  static const std::map<std::string_view, CodeSet> categories = probe_categories();
  std::string list;
  CodeSet covered;
  for (const auto& [name, members] : categories) {
    const bool fits =
        allows_excess && (members - set).ranges().size() * 8 < (members & set).ranges().size();
    if (!(fits || set.includes(members)) || covered.includes(members)) continue;
    list += property_escape(name);
    covered = covered | members;
  }
  // A range that is partly covered may be written whole, which never takes more ranges.
  std::vector<CodeRange> remainder;
  for (const CodeRange& range : set.ranges()) {
    if (!covered.includes(range)) remainder.push_back(range);
  }
  return {list + list_ranges(CodeSet(std::move(remainder))), covered - set};
}

}  // namespace

std::string pcre2_class(const CodeSet& set) {
  const auto ranges = set.ranges();
  if (ranges.size() == 1 && ranges[0].first == ranges[0].last) return escape(ranges[0].first);
  const std::string inside = list_members(set, false).members;
  const std::string outside = list_members(~set, false).members;
  const bool negates = inside.empty() || (!outside.empty() && outside.size() < inside.size());
  std::string plain = negates ? "[^" + outside + "]" : "[" + inside + "]";
  if (plain.size() <= kShortClassBytes) return plain;
  // For a set such as the letters that aren't Han, list categories and exclude the excess with a
  // look-ahead. Repeating that group is slower than a short class, but faster than so many ranges.
  const auto [members, excess] = list_members(set, true);
  std::string guarded = "(?:(?![" + list_ranges(excess) + "])[" + members + "])";
  return !excess.empty() && 2 * guarded.size() < plain.size() ? guarded : plain;
}

}  // namespace hotops::tokenizer
