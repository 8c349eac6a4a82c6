#pragma once

#include "core/tokenizer/stages.h"
#include "core/tokenizer/unicode/unicode.h"

namespace hotops::tokenizer {

// 's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
class Gpt2Splitter final : public Splitter {
 public:
  void split(std::string_view segment, WordStarts starts) const override;

 private:
  CharClasses classes_;
};

}  // namespace hotops::tokenizer
