// SentencePiece's compiled rules: the byte size of a trie, the trie, and the replacements, each of
// which ends in a zero byte. The trie is a double array in the format of darts-clone.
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
  // Reads and checks a string of base 64.
  explicit Charsmap(const JsonField& field);

  struct Match {
    // That of the shortest key with which the text starts.
    std::optional<std::string_view> replacement;
    // Whether there is one, or the text is the start of a key.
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
