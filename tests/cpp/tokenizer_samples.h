#pragma once

#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "core/tokenizer/text/byte_level.h"

namespace hotops::tokenizer {

// Each byte is its own id; then come "ab", "abc" and "<end>".
inline std::string tiny_json() {
  auto json = nlohmann::json::parse(R"({
    "added_tokens": [{"id": 258, "content": "<end>", "special": true}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "decoder": {"type": "ByteLevel"},
    "model": {"vocab": {"ab": 256, "abc": 257}, "merges": ["a b", "ab c"]}})");
  for (int byte = 0; byte < 256; ++byte) json["model"]["vocab"][byte_level_char(byte)] = byte;
  return json.dump();
}

// Each text draws on only a few fragments, so that rare combinations are frequent in some texts.
inline std::string random_text(std::mt19937& random, size_t length) {
  static const std::vector<std::string> fragments = {
      "a",    "b",     "c", "s",   "ll",   "S",    "RE",     "é",      "Ж",      "ſ",
      "ǅ",    "ʰ",     "א", "中",  "の",   "・",   "\u3099", "\u3040", "𐐀",      "\u0301",
      "1",    "23",    "٣", "𝟙",   " ",    "\t",   "\n",     "\r",     "\u00A0", "\u3000",
      "'",    "/",     "!", "€",   "🙂", "\x01", "▁",      "'s",     "\u200B", "\u0085",
      "    ", "<end>", ">", "'ll", "\n ",  "."};
  std::vector<std::string> chosen(2 + random() % 10);
  for (std::string& fragment : chosen) fragment = fragments[random() % fragments.size()];
  std::string text;
  for (size_t i = 0; i < length; ++i) text += chosen[random() % chosen.size()];
  return text;
}

}  // namespace hotops::tokenizer
