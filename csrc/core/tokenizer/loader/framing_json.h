#pragma once

#include "core/tokenizer/framing.h"
#include "core/tokenizer/loader/json_field.h"

namespace hotops::tokenizer {

// Reads the post-processor, the truncation and the padding, as far as they touch one text's ids.
Framing read_framing(const JsonField& root);

}  // namespace hotops::tokenizer
