#pragma once

#include <span>
#include <vector>

namespace hotops::tokenizer {

inline constexpr char32_t kLastCode = 0x10FFFF;

struct CodeRange {
  char32_t first;
  char32_t last;

  bool operator==(const CodeRange&) const = default;
};

// A set of Unicode scalar values, stored as sorted ranges that neither overlap nor touch.
class CodeSet {
 public:
  CodeSet() = default;
  // The ranges may overlap, come in any order, and cover surrogates or numbers above Unicode.
  explicit CodeSet(std::vector<CodeRange> ranges);
  static CodeSet of(char32_t code) { return CodeSet(std::vector<CodeRange>{{code, code}}); }

  std::span<const CodeRange> ranges() const { return ranges_; }
  bool empty() const { return ranges_.empty(); }
  bool contains(char32_t code) const { return includes(CodeRange{code, code}); }
  bool includes(CodeRange range) const;
  bool includes(const CodeSet& other) const;

  bool operator==(const CodeSet&) const = default;
  CodeSet operator~() const;
  CodeSet operator|(const CodeSet& other) const;
  CodeSet operator&(const CodeSet& other) const { return ~(~*this | ~other); }
  CodeSet operator-(const CodeSet& other) const { return ~(~*this | other); }

 private:
  // `range` must not start before any range that is already stored.
  void append(CodeRange range);

  std::vector<CodeRange> ranges_;
};

}  // namespace hotops::tokenizer
