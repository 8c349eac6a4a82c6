#include "core/tokenizer/unicode/code_set.h"

#include <algorithm>

namespace hotops::tokenizer {
namespace {

constexpr CodeRange kEncodable[] = {{0, 0xD7FF}, {0xE000, kLastCode}};

bool starts_earlier(const CodeRange& left, const CodeRange& right) {
  return left.first < right.first;
}

}  // namespace

CodeSet::CodeSet(std::vector<CodeRange> ranges) {
  std::sort(ranges.begin(), ranges.end(), starts_earlier);
  for (const CodeRange& bounds : kEncodable) {
    for (const CodeRange& range : ranges) {
      const CodeRange part{std::max(range.first, bounds.first), std::min(range.last, bounds.last)};
      if (part.first <= part.last) append(part);
    }
  }
}

bool CodeSet::includes(CodeRange range) const {
  const auto ours =
      std::partition_point(ranges_.begin(), ranges_.end(),
                           [&](const CodeRange& each) { return each.last < range.last; });
  return ours != ranges_.end() && ours->first <= range.first;
}

bool CodeSet::includes(const CodeSet& other) const {
  return std::all_of(other.ranges_.begin(), other.ranges_.end(),
                     [&](CodeRange range) { return includes(range); });
}

CodeSet CodeSet::operator~() const {
  CodeSet gaps;
  auto range = ranges_.begin();
  for (const CodeRange& bounds : kEncodable) {
    char32_t next = bounds.first;
    for (; range != ranges_.end() && range->last <= bounds.last; ++range) {
      if (next < range->first) gaps.append({next, range->first - 1});
      next = range->last + 1;
    }
    if (next <= bounds.last) gaps.append({next, bounds.last});
  }
  return gaps;
}

CodeSet CodeSet::operator|(const CodeSet& other) const {
  std::vector<CodeRange> all(ranges_.size() + other.ranges_.size());
  std::merge(ranges_.begin(), ranges_.end(), other.ranges_.begin(), other.ranges_.end(),
             all.begin(), starts_earlier);
  CodeSet both;
  for (const CodeRange& range : all) both.append(range);
  return both;
}

void CodeSet::append(CodeRange range) {
  if (ranges_.empty() || range.first > ranges_.back().last + 1) {
    ranges_.push_back(range);
  } else {
    ranges_.back().last = std::max(ranges_.back().last, range.last);
  }
}

}  // namespace hotops::tokenizer
