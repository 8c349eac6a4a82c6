#pragma once

#include <memory>
#include <string_view>

#include "core/common/function_ref.h"
#include "core/tokenizer/text/piece.h"

namespace hotops::tokenizer {

// What Split and Replace look for: a string, or a regex as Oniguruma reads it. Threads may share
// it.
class Pattern {
 public:
  virtual ~Pattern() = default;

  // Reports the matches in valid UTF-8 from left to right, as `tokenizers` finds them.
  virtual void for_each_match(std::string_view text, FunctionRef<void(Span)> found) const = 0;
};

class JsonField;
// Reads {"String": ...} or {"Regex": ...}.
std::shared_ptr<const Pattern> read_pattern(const JsonField& field);

}  // namespace hotops::tokenizer
