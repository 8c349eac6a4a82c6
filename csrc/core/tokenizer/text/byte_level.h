// The ByteLevel alphabet from GPT-2, which maps each of the 256 bytes to a printable character. A
// space becomes Ġ.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace hotops::tokenizer {

std::string byte_level_char(uint8_t byte);

// The bytes that a token stands for, or nullopt if it has a character outside the alphabet.
std::optional<std::string> byte_level_to_bytes(std::string_view token);

}  // namespace hotops::tokenizer
