#pragma once

#include "core/tokenizer/loader/json_field.h"
#include "core/tokenizer/post_processor/post_processor.h"

namespace hotops::tokenizer {

// Reads the members post_processor, truncation and padding.
PostProcessor read_post_processor(const JsonField& root);

// The layout that the member post_processor gives a single text or a pair.
Template read_template(const JsonField& root, bool is_pair, bool with_special);

}  // namespace hotops::tokenizer
