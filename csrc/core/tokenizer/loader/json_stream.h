#pragma once

#include <string_view>

#include "core/common/function_ref.h"
#include "core/tokenizer/loader/json_field.h"

namespace hotops::tokenizer {

// Gets an element of model.vocab or model.merges, with its key if it is in an object.
using ElementSink = FunctionRef<void(const std::string* key, const JsonField::Json& element)>;

// Parses a tokenizer.json, but hands the elements of its two large members on and leaves those
// empty: as a tree they would take ten times the memory.
JsonField::Json parse_streaming(std::string_view text, ElementSink vocab, ElementSink merges);

}  // namespace hotops::tokenizer
