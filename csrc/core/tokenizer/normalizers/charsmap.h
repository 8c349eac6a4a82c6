// SentencePiece's precompiled normalization map. The format is the trie's size in bytes, the trie
// (a double array as darts-clone writes it), then the zero-terminated replacement strings.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hotops::tokenizer {

class JsonField;

class Charsmap {
 public:
  // Decodes and validates a base64 string.
  explicit Charsmap(const JsonField& field);

  struct Match {
    // The replacement for the shortest key that is a prefix of the text.
    std::optional<std::string_view> replacement;
    // Whether there is a replacement, or the text is a prefix of some key.
    bool meets_key = false;
  };
  Match match(std::string_view text) const;

 private:
  size_t children(size_t node) const;
  void check_replacements(const JsonField& field) const;

  std::vector<uint32_t> units_;
  std::string replacements_;
};

}  // namespace hotops::tokenizer
