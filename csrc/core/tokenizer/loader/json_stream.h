#pragma once

#include <string_view>

#include "core/common/function_ref.h"
#include "core/tokenizer/loader/json_field.h"

namespace hotops::tokenizer {

// Receives one element of model.vocab or model.merges. `key` is null for the elements of a list.
using ElementSink = FunctionRef<void(const std::string* key, const JsonField::Json& element)>;

// Parses a tokenizer.json. The elements of model.vocab and model.merges go to the sinks, and those
// members stay empty in the result, because as a tree they would take ten times the memory.
JsonField::Json parse_streaming(std::string_view text, ElementSink vocab, ElementSink merges);

}  // namespace hotops::tokenizer
