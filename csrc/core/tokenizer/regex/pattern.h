#pragma once

#include <memory>
#include <string_view>

#include "core/common/function_ref.h"
#include "core/tokenizer/text/piece.h"

namespace hotops::tokenizer {

// The pattern of a Split or Replace: a literal string, or a regex. It is thread-safe.
class Pattern {
 public:
  virtual ~Pattern() = default;

  // Reports the matches in valid UTF-8 from left to right, as `tokenizers` finds them.
  virtual void for_each_match(std::string_view text, FunctionRef<void(Span)> found) const = 0;
};

class JsonField;
// Reads {"String": ...} or {"Regex": ...}.
std::shared_ptr<const Pattern> read_pattern(const JsonField& field);

// The text of the member "Regex", which format 2.0 holds in an object beside its "syntax".
JsonField regex_source(const JsonField& regex);

}  // namespace hotops::tokenizer
