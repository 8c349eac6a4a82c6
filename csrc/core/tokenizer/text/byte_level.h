// GPT-2's alphabet, which spells each of the 256 bytes as one printable character.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace hotops::tokenizer {

std::string spell_byte(uint8_t byte);

// The bytes that a token spells, or nothing if it has a character outside the alphabet.
std::optional<std::string> spelled_bytes(std::string_view token);

}  // namespace hotops::tokenizer
