#pragma once

#include "core/tokenizer/loader/json_field.h"
#include "core/tokenizer/post_processor/post_processor.h"

namespace hotops::tokenizer {

// Reads the members post_processor, truncation and padding, as they apply to single texts.
PostProcessor read_post_processor(const JsonField& root);

}  // namespace hotops::tokenizer
