#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <variant>

#include "core/tokenizer/buffer.h"

namespace hotops::tokenizer {

// A view of input text: UTF-8, or an array of code points in one of the three widths that CPython
// stores strings in. Accepting those lets worker threads convert them to UTF-8 without the GIL.
using Text = std::variant<std::string_view, std::span<const uint8_t>, std::span<const uint16_t>,
                          std::span<const uint32_t>>;

// In bytes or code points, whichever the text is made of.
size_t length(const Text& text);

// The text as valid UTF-8, in `storage` if it had to be converted. Throws std::invalid_argument,
// with the position, for an invalid byte or a surrogate.
std::string_view checked_utf8(const Text& text, Buffer<char>& storage);

}  // namespace hotops::tokenizer
