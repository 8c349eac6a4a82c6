#include "core/tokenizer/pre_tokenizers/pre_tokenizer.h"

#include <string>

#include "core/tokenizer/loader/json_field.h"
#include "core/tokenizer/pre_tokenizers/replace_steps.h"
#include "core/tokenizer/pre_tokenizers/split_steps.h"

namespace hotops::tokenizer {
namespace {

using namespace pre_tokenizers;
using Steps = std::vector<PreTokenizer>;

// Each step calls the next, so this limits the stack depth.
constexpr size_t kMaxComponents = 64;

Behavior read_behavior(const JsonField& field) {
  const std::string& name = field.string();
  if (name == "Removed") return Behavior::kRemoved;
  if (name == "Isolated") return Behavior::kIsolated;
  if (name == "MergedWithPrevious") return Behavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::kMergedWithNext;
  if (name == "Contiguous") return Behavior::kContiguous;
  field.unsupported();
}

enum class Prepend { kAlways, kFirst, kNever };

Prepend read_prepend_scheme(const JsonField& field) {
  if (field.is_null() || field.string() == "always") return Prepend::kAlways;
  if (field.string() == "first") return Prepend::kFirst;
  if (field.string() == "never") return Prepend::kNever;
  field.unsupported();
}

Steps read_byte_level(const JsonField& field) {
  Steps steps;
  if (field["add_prefix_space"].flag()) steps.push_back(prefix_marker(" ", false));
  if (field["use_regex"].flag(true)) steps.push_back(by_splitter(splitters::gpt2()));
  steps.push_back(map_to_byte_level());
  return steps;
}

Steps read_metaspace(const JsonField& field) {
  const std::string marker = field["replacement"].character();
  const Prepend prepend = read_prepend_scheme(field["prepend_scheme"]);
  if (!field["add_prefix_space"].flag(true) && prepend != Prepend::kNever) {
    field["add_prefix_space"].fail("false needs a prepend_scheme of \"never\"");
  }
  Steps steps;
  if (prepend != Prepend::kNever) {
    steps.push_back(prefix_marker(marker, prepend == Prepend::kFirst));
  }
  steps.push_back(mark_spaces(marker));
  if (field["split"].flag(true)) steps.push_back(by_splitter(splitters::before_marker(marker)));
  return steps;
}

PreTokenizer read_split(const JsonField& field) {
  const Behavior behavior = read_behavior(field["behavior"]);
  const bool invert = field["invert"].flag();
  // The patterns with a hand-written splitter match every character, so nothing is removed.
  if (const JsonField regex = field["pattern"]["Regex"];
      behavior == Behavior::kRemoved && invert && !regex.is_null()) {
    const auto [splitter, count] = splitters::for_patterns({&regex.string(), 1});
    if (count == 1) return by_splitter(splitter);
  }
  return by_pattern(read_pattern(field["pattern"]), behavior, invert);
}

PreTokenizer read_fixed_length(const JsonField& field) {
  constexpr size_t kDefaultLength = 5;
  const JsonField length = field["length"];
  if (length.is_null()) return by_length(kDefaultLength);
  if (length.natural() == 0) length.fail("expected 1 or more, got 0");
  return by_length(length.natural());
}

Steps read_component(const JsonField& field) {
  const std::string type = field["type"].string();
  if (type == "ByteLevel") return read_byte_level(field);
  if (type == "Metaspace") return read_metaspace(field);
  if (type == "Split") return {read_split(field)};
  if (type == "FixedLength") return {read_fixed_length(field)};
  if (type == "WhitespaceSplit") return {by_spaces()};
  if (type == "Whitespace") return {by_spaces_and_word_edges()};
  if (type == "BertPreTokenizer") return {by_spaces_and_punctuation()};
  if (type == "UnicodeScripts") return {by_scripts()};
  if (type == "Digits") return {by_digits(field["individual_digits"].flag())};
  if (type == "Punctuation") {
    const JsonField behavior = field["behavior"];
    return {by_punctuation(behavior.is_null() ? Behavior::kIsolated : read_behavior(behavior))};
  }
  if (type == "CharDelimiterSplit") {
    return {by_delimiter(character_at(field["delimiter"].character(), 0))};
  }
  field.unsupported();
}

// The regexes of the leading Split components whose behavior is Isolated.
std::vector<std::string> isolating_regexes(std::span<const JsonField> components) {
  std::vector<std::string> regexes;
  for (const JsonField& field : components) {
    if (field["type"].json() != "Split" || field["behavior"].json() != "Isolated" ||
        field["invert"].flag() || field["pattern"]["Regex"].is_null()) {
      break;
    }
    regexes.push_back(field["pattern"]["Regex"].string());
  }
  return regexes;
}

}  // namespace

std::vector<PreTokenizer> read_pre_tokenizers(const JsonField& field) {
  const std::vector<JsonField> components = field.components("pretokenizers");
  if (components.size() > kMaxComponents) {
    field.fail("expected at most " + std::to_string(kMaxComponents) + " pre-tokenizers, got " +
               std::to_string(components.size()));
  }
  Steps steps;
  for (std::span<const JsonField> rest = components; !rest.empty();) {
    const std::vector<std::string> regexes = isolating_regexes(rest);
    const auto [splitter, count] = splitters::for_patterns(regexes);
    const Steps more = count > 0 ? Steps{by_splitter(splitter)} : read_component(rest[0]);
    steps.insert(steps.end(), more.begin(), more.end());
    rest = rest.subspan(std::max<size_t>(count, 1));
  }
  return steps;
}

}  // namespace hotops::tokenizer
