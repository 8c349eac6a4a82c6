// Reads Hugging Face's tokenizer.json. Malformed, inconsistent or unsupported content throws
// std::invalid_argument with its JSON path.
#pragma once

#include <string_view>

#include "core/tokenizer/pipeline/pipeline.h"

namespace hotops::tokenizer {

Pipeline read_pipeline(std::string_view json);

// Reads only what decoding needs, which is quicker.
Detokenizer read_detokenizer(std::string_view json);

}  // namespace hotops::tokenizer
