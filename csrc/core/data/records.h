// Finds where the records of a corpus file end, so that threads can parse its chunks separately.
// Each function takes UTF-8 with LF line ends that starts at a record, and stops before the first
// record that isn't complete. Blank records are left out.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace hotops::data {

struct Record {
  int64_t begin;
  int64_t end;    // Where its line end or comma is.
  int64_t line;   // Where it begins, counted from 0.
  int64_t cells;  // Of a CSV row, or 0 if the row has text after a closing quote. Otherwise 1.
};

struct Records {
  std::vector<Record> records;
  // The bytes and the line ends that precede the first incomplete record.
  int64_t size = 0;
  int64_t lines = 0;
  bool has_cr = false;
};

// Also says whether the text has a CR, in which case the caller has yet to convert its line ends.
Records find_lines(std::string_view text);
// Runs of lines that aren't blank. A blank line completes one.
Records find_paragraphs(std::string_view text);
// Values that may span lines, and end with a line.
Records find_json_values(std::string_view text);
// The elements of an array, after its opening bracket. Stops at the closing bracket.
Records find_json_elements(std::string_view text);
// A row of nothing but delimiters is blank.
Records find_csv_rows(std::string_view text, char delimiter, bool has_quotes);

}  // namespace hotops::data
