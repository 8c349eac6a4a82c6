#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/tokenizer/buffer.h"

namespace hotops::tokenizer {

// A bit for each byte of a text and for its end, set where a word starts.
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

// Cuts a text into adjoining words, a block of bytes at a time.
class Splitter {
 public:
  virtual ~Splitter() = default;

  // `text` is valid UTF-8 and not empty, and `starts` comes zeroed. A model's safe cuts differ:
  // they add to `starts`, and must not decode `text`, which has a byte 0xFF for each added token.
  virtual void split(std::string_view text, WordStarts starts) const = 0;

  // The first place after `from` at which the two sides can be split apart, or the text's size.
  virtual size_t next_boundary(std::string_view text, size_t from) const;
};

using SharedSplitter = std::shared_ptr<const Splitter>;

namespace splitters {

SharedSplitter gpt2();

// If a hand-written splitter does the work of the first few of `patterns`, each applied in turn
// with its matches isolated: that splitter, and how many they are. Otherwise null and 0.
std::pair<SharedSplitter, size_t> for_patterns(std::span<const std::string> patterns);

// Cuts before each ASCII white space and, with `punctuation`, around each ASCII punctuation mark.
// A single space stays with the mark that it precedes.
SharedSplitter before_spaces(bool punctuation);

// Cuts before each `marker`, one character, unless it comes after one of `joiners`.
SharedSplitter before_marker(std::string marker, const std::u32string& joiners = {});

// Whether a token can hold two bytes side by side, by byte_pair().
using JoinedBytes = std::vector<bool>;
inline constexpr size_t kBytePairs = 1 << 16;

inline size_t byte_pair(char first, char second) {
  return static_cast<uint8_t>(first) | static_cast<size_t>(static_cast<uint8_t>(second)) << 8;
}

// Cuts between many of the characters whose facing bytes are not joined; without `in_ascii`, only
// near other characters.
SharedSplitter between_unjoined(const JoinedBytes& joined, bool in_ascii);

}  // namespace splitters
}  // namespace hotops::tokenizer
