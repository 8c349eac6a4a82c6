// Reads Hugging Face's tokenizer.json. Malformed, inconsistent or unsupported content throws
// std::invalid_argument with its JSON path.
#pragma once

#include <string_view>

#include "core/tokenizer/pipeline/pipeline.h"

namespace hotops::tokenizer {

Pipeline read_pipeline(std::string_view json);

// Reads only what decoding needs, which is quicker.
Detokenizer read_detokenizer(std::string_view json);

// For callers that lay out rows themselves. `json` needs only the members post_processor,
// truncation and padding.
PostProcessor parse_post_processor(std::string_view json);
Template parse_template(std::string_view json, bool is_pair, bool with_special);

}  // namespace hotops::tokenizer
