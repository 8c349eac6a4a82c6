#pragma once

#include <array>
#include <memory>

#include "core/tokenizer/added_tokens.h"
#include "core/tokenizer/detokenizer.h"
#include "core/tokenizer/stages.h"

namespace hotops::tokenizer {

// The stages that a tokenizer.json describes, in the order in which text meets them.
struct Pipeline {
  // Those matched in the raw text, then those marked `normalized`, matched in what is left.
  std::array<AddedTokens, 2> added_tokens;
  bool add_prefix_space = false;
  std::unique_ptr<const Splitter> splitter;
  std::unique_ptr<const Model> model;
  Detokenizer detokenizer;
};

}  // namespace hotops::tokenizer
