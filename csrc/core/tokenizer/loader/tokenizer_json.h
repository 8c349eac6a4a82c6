// Reads Hugging Face's tokenizer.json. What is malformed, inconsistent or not supported throws
// std::invalid_argument with its place in the file.
#pragma once

#include <string_view>

#include "core/tokenizer/pipeline/pipeline.h"

namespace hotops::tokenizer {

Pipeline read_pipeline(std::string_view json);

// Reads only what decoding needs, which is quicker.
Detokenizer read_detokenizer(std::string_view json);

}  // namespace hotops::tokenizer
