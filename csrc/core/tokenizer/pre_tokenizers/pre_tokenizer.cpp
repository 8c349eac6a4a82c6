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

Behavior behavior_of(const JsonField& field) {
  return field["behavior"].is_null() ? Behavior::kIsolated : read_behavior(field["behavior"]);
}

Prepend read_prepend_scheme(const JsonField& field, Prepend first) {
  if (field.is_null() || field.string() == "always") return Prepend::kAlways;
  if (field.string() == "first") return first;
  if (field.string() == "never") return Prepend::kNever;
  field.unsupported();
}

Steps read_byte_level(const JsonField& field) {
  Steps steps;
  if (field["add_prefix_space"].flag()) steps.push_back(prefix_marker(" ", Prepend::kAlways));
  if (field["use_regex"].flag(true)) steps.push_back(by_splitter(splitters::gpt2()));
  steps.push_back(map_to_byte_level());
  return steps;
}

Steps with_marked_spaces(const std::string& marker, Prepend prepend) {
  if (prepend == Prepend::kNever) return {mark_spaces(marker)};
  return {prefix_marker(marker, prepend), mark_spaces(marker)};
}

Steps read_metaspace(const JsonField& field) {
  const std::string marker = field["replacement"].character();
  const Prepend prepend = read_prepend_scheme(field["prepend_scheme"], Prepend::kAtTextStart);
  if (!field["add_prefix_space"].flag(true) && prepend != Prepend::kNever) {
    field["add_prefix_space"].fail("false needs a prepend_scheme of \"never\"");
  }
  Steps steps = with_marked_spaces(marker, prepend);
  if (field["split"].flag(true)) steps.push_back(by_splitter(splitters::before_marker(marker)));
  return steps;
}

PreTokenizer read_split(const JsonField& field) {
  const Behavior behavior = behavior_of(field);
  const bool invert = field["invert"].flag(false);
  // The patterns with a hand-written splitter match every character, so nothing is removed.
  if (const JsonField regex = field["pattern"]["Regex"];
      behavior == Behavior::kRemoved && invert && !regex.is_null()) {
    const auto [splitter, count] = splitters::for_patterns({&regex_source(regex).string(), 1});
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

Steps read_component(const JsonField& field, Format format) {
  const std::string type = field["type"].string();
  if (type == "ByteLevel") return read_byte_level(field);
  if (type == "Metaspace") return read_metaspace(field);
  if (type == "Split") return {read_split(field)};
  if (type == "FixedLength") return {read_fixed_length(field)};
  if (type == "WhitespaceSplit") return {by_spaces()};
  if (type == "Whitespace") return {by_spaces_and_word_edges()};
  if (type == "BertPreTokenizer") return {by_spaces_and_punctuation(format)};
  if (type == "UnicodeScripts") return {by_scripts()};
  if (type == "Digits") return {by_digits(field["individual_digits"].flag(), format)};
  if (type == "Punctuation") return {by_punctuation(behavior_of(field), format)};
  if (type == "CharDelimiterSplit") {
    return {by_delimiter(character_at(field["delimiter"].character(), 0))};
  }
  field.unsupported();
}

// The regexes of the leading Split components whose behavior is Isolated. Those that have a
// hand-written splitter mean the same in every syntax.
std::vector<std::string> isolating_regexes(std::span<const JsonField> components) {
  std::vector<std::string> regexes;
  for (const JsonField& field : components) {
    if (field["type"].json() != "Split" || behavior_of(field) != Behavior::kIsolated ||
        field["invert"].flag(false) || field["pattern"]["Regex"].is_null()) {
      break;
    }
    regexes.push_back(regex_source(field["pattern"]["Regex"]).string());
  }
  return regexes;
}

bool splits_before(const JsonField& field, const std::string& marker) {
  return field["type"].json() == "Split" && field["pattern"]["String"].json() == marker &&
         behavior_of(field) == Behavior::kMergedWithNext && !field["invert"].flag(false);
}

// Format 2.0 has a Metaspace in two parts: this, and a Split as the first of the `components`. That
// Split is removed from them and joined to this again, which lets the words be cached.
Steps read_piece_normalizer(const JsonField& field, std::span<const JsonField>& components) {
  if (field.is_null()) return {};
  for (const JsonField& step : components) {
    if (step["type"].json() == "Metaspace") step.fail("it can't follow a piece_normalizer");
  }
  if (field["type"].json() == "PrefixSpace") return {prefix_marker(" ", Prepend::kAlways)};
  if (field["type"].json() != "Metaspace") field.unsupported();
  const std::string marker = field["replacement"].character();
  const Prepend prepend = read_prepend_scheme(field["prepend"], Prepend::kFirstPiece);
  const bool splits = !components.empty() && splits_before(components[0], marker);
  Steps steps;
  if (const JsonField match = field["whitespace_match"]; match.string() == "only_space") {
    steps = with_marked_spaces(marker, prepend);
  } else if (match.string() != "any_unicode") {
    match.unsupported();
  } else if (splits && prepend == Prepend::kAlways) {
    steps = {by_spaces(), prefix_marker(marker, prepend)};
  } else {
    steps = {mark_words(marker, prepend)};
  }
  if (splits) {
    steps.push_back(by_splitter(splitters::before_marker(marker)));
    components = components.subspan(1);
  }
  return steps;
}

}  // namespace

std::vector<PreTokenizer> read_pre_tokenizers(const JsonField& root, Format format) {
  const JsonField field = root["pre_tokenizer"];
  const std::vector<JsonField> components = field.components("pretokenizers");
  if (components.size() > kMaxComponents) {
    field.fail("expected at most " + std::to_string(kMaxComponents) + " pre-tokenizers, got " +
               std::to_string(components.size()));
  }
  std::span<const JsonField> rest = components;
  Steps steps = read_piece_normalizer(root["piece_normalizer"], rest);
  while (!rest.empty()) {
    const std::vector<std::string> regexes = isolating_regexes(rest);
    const auto [splitter, count] = splitters::for_patterns(regexes);
    const Steps more = count > 0 ? Steps{by_splitter(splitter)} : read_component(rest[0], format);
    steps.insert(steps.end(), more.begin(), more.end());
    rest = rest.subspan(std::max<size_t>(count, 1));
  }
  if (root["model"]["byte_level"].flag(false)) steps.push_back(map_to_byte_level());
  return steps;
}

}  // namespace hotops::tokenizer
