#include "core/data/records.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace hotops::data {
namespace {

constexpr size_t kNotFound = std::string_view::npos;
constexpr std::string_view kSpaces = " \t\n\v\f";

bool is_blank(std::string_view text, std::string_view blanks = kSpaces) {
  return text.find_first_not_of(blanks) == kNotFound;
}

// Adds the record that runs from `found.size` to `end`, and steps past its separator.
void add_record(Records& found, std::string_view text, size_t end, int64_t cells = 1,
                std::string_view blanks = kSpaces) {
  const std::string_view record = text.substr(found.size, end - found.size);
  if (!is_blank(record, blanks)) {
    found.records.push_back({found.size, static_cast<int64_t>(end), found.lines, cells});
  }
  for (size_t i = record.find('\n'); i != kNotFound; i = record.find('\n', i + 1)) ++found.lines;
  found.lines += text[end] == '\n' ? 1 : 0;
  found.size = static_cast<int64_t>(end) + 1;
}

size_t end_of_json_string(std::string_view text, size_t opening) {
  size_t quote = text.find('"', opening + 1);
  // An odd number of backslashes escapes a quote.
  while (quote != kNotFound && (quote - text.find_last_not_of('\\', quote - 1)) % 2 == 0) {
    quote = text.find('"', quote + 1);
  }
  return quote;
}

// The first of `stops` that is outside all strings and brackets.
size_t end_of_json_value(std::string_view text, size_t begin, std::string_view stops) {
  int64_t depth = 0;
  for (size_t i = begin; i < text.size(); ++i) {
    const char byte = text[i];
    if (depth <= 0 && stops.find(byte) != kNotFound) return i;
    if (byte == '{' || byte == '[') ++depth;
    if (byte == '}' || byte == ']') --depth;
    if (byte == '"') i = end_of_json_string(text, i);
    if (i == kNotFound) break;
  }
  return kNotFound;
}

Records find_json(std::string_view text, std::string_view stops) {
  Records found;
  while (true) {
    for (; found.size < std::ssize(text) && is_blank(text.substr(found.size, 1)); ++found.size) {
      found.lines += text[found.size] == '\n' ? 1 : 0;
    }
    const size_t end = end_of_json_value(text, found.size, stops);
    if (end == kNotFound) return found;
    add_record(found, text, end);
    if (text[end] == ']') {
      --found.size;
      return found;
    }
  }
}

size_t closing_csv_quote(std::string_view text, size_t opening) {
  size_t quote = text.find('"', opening + 1);
  while (quote != kNotFound && text.substr(quote).starts_with("\"\"")) {
    quote = text.find('"', quote + 2);
  }
  return quote;
}

}  // namespace

Records find_lines(std::string_view text) {
  Records found;
  for (size_t end = text.find('\n'); end != kNotFound; end = text.find('\n', end + 1)) {
    const std::string_view line = text.substr(found.size, end - found.size);
    found.has_cr |= line.find('\r') != kNotFound;
    if (!is_blank(line)) {
      found.records.push_back({found.size, static_cast<int64_t>(end), found.lines, 1});
    }
    ++found.lines;
    found.size = static_cast<int64_t>(end) + 1;
  }
  found.has_cr |= text.find('\r', found.size) != kNotFound;
  return found;
}

Records find_paragraphs(std::string_view text) {
  Records found;
  size_t begin = 0;
  for (size_t end = text.find('\n'); end != kNotFound; end = text.find('\n', begin)) {
    if (is_blank(text.substr(begin, end - begin))) {
      if (found.size < static_cast<int64_t>(begin)) add_record(found, text, begin - 1);
      add_record(found, text, end);
    }
    begin = end + 1;
  }
  return found;
}

Records find_json_values(std::string_view text) { return find_json(text, "\n"); }

Records find_json_elements(std::string_view text) { return find_json(text, ",]"); }

Records find_csv_rows(std::string_view text, char delimiter, bool has_quotes) {
  const std::string blanks = std::string(kSpaces) + delimiter;
  const auto ends_cell = [&](char byte) { return byte == delimiter || byte == '\n'; };
  Records found;
  int64_t cells = 0;
  bool is_well_quoted = true;
  for (size_t begin = 0; begin < text.size();) {
    const bool is_quoted = has_quotes && text[begin] == '"';
    const size_t quote = is_quoted ? closing_csv_quote(text, begin) : begin;
    if (quote == kNotFound) break;
    const size_t end = std::find_if(text.begin() + quote, text.end(), ends_cell) - text.begin();
    if (end == text.size()) break;
    if (is_quoted && end != quote + 1) is_well_quoted = false;
    ++cells;
    if (text[end] == '\n') {
      add_record(found, text, end, is_well_quoted ? cells : 0, blanks);
      cells = 0;
      is_well_quoted = true;
    }
    begin = end + 1;
  }
  return found;
}

}  // namespace hotops::data
