#pragma once

#include <string_view>

namespace hotops::tokenizer {

// Loads any bytes as a tokenizer.json, encodes its extra member "text" in every way, and decodes.
// Returns whether the file loaded. Throws if two ways disagree or an error is of the wrong kind.
bool check_tokenizer(std::string_view json);

}  // namespace hotops::tokenizer
