#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/tokenizer/buffer.h"
#include "core/tokenizer/splitters/word_rule.h"

namespace hotops::tokenizer {

// A bit mask with one bit for each byte of a text and one for its end, set where a word starts.
using WordStarts = std::span<uint64_t>;
inline constexpr size_t kBlockBytes = 64;

inline void mark(WordStarts starts, size_t position) {
  starts[position / kBlockBytes] |= uint64_t{1} << position % kBlockBytes;
}

inline WordStarts cleared_starts(Buffer<uint64_t>& storage, size_t bytes) {
  const size_t blocks = bytes / kBlockBytes + 1;
  const WordStarts starts(storage.make_room(blocks), blocks);
  std::fill(starts.begin(), starts.end(), 0);
  return starts;
}

// Finds the word boundaries of a text, 64 bytes at a time. Hand-written splitters replace the
// regexes of common models, since a regex engine would take most of the encoding time.
class Splitter {
 public:
  virtual ~Splitter() = default;

  // `text` is valid UTF-8 and not empty, and `starts` is zeroed. Model::safe_splitters() are called
  // differently: they must add to the bits already in `starts`, and must not decode `text`, which
  // has a 0xFF byte for each added token.
  virtual void split(std::string_view text, WordStarts starts) const = 0;

  // The first position after `from` at which the text can be divided so that splitting each side
  // alone gives the same words, or text.size() if there is none.
  virtual size_t next_boundary(std::string_view text, size_t from) const;

  // The regex that it stands for, if any.
  virtual std::optional<WordRule> word_rule() const { return std::nullopt; }
};

using SharedSplitter = std::shared_ptr<const Splitter>;

namespace splitters {

SharedSplitter gpt2();

// Looks for a hand-written splitter that equals the first few `patterns`, applied in turn as Split
// with the Isolated behavior. Returns it and how many patterns it covers, or null and 0.
std::pair<SharedSplitter, size_t> for_patterns(std::span<const std::string> patterns);

// Splits before each ASCII white space and, with `punctuation`, around each ASCII punctuation mark.
// A single space stays with the mark that follows it.
SharedSplitter before_spaces(bool punctuation);

// Splits before each `marker`, which is one character, unless one of `joiners` precedes it.
SharedSplitter before_marker(std::string marker, const std::u32string& joiners = {});

// Indexed by byte_pair(): whether the two bytes can be adjacent inside a token.
using JoinedBytes = std::vector<bool>;
inline constexpr size_t kBytePairs = 1 << 16;

inline size_t byte_pair(char first, char second) {
  return static_cast<uint8_t>(first) | static_cast<size_t>(static_cast<uint8_t>(second)) << 8;
}

// Splits between characters whose adjacent bytes are not `joined`, though not at every such point.
// Without `in_ascii`, it skips pairs of ASCII characters.
SharedSplitter between_unjoined(const JoinedBytes& joined, bool in_ascii);

}  // namespace splitters
}  // namespace hotops::tokenizer
