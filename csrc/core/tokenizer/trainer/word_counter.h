#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "core/tokenizer/splitters/splitter.h"
#include "core/tokenizer/text/text.h"
#include "core/tokenizer/trainer/progress.h"
#include "core/tokenizer/trainer/word_counts.h"

namespace hotops::tokenizer {

// Counts the words in a stream of texts, on several threads.
class WordCounter {
 public:
  // `separators` are removed from the texts by leftmost-longest match. None may be empty.
  WordCounter(SharedSplitter splitter, std::span<const std::string> separators, int threads);

  // Throws std::invalid_argument, with the text's index in the stream, for invalid Unicode.
  void add(std::span<const Text> texts, TrainingProgress progress);

  size_t texts_seen() const { return texts_seen_; }

  // Returns the counts so far and resets them.
  WordCounts take(TrainingProgress progress);

 private:
  // Stretches of text that can be split into words independently.
  using Chunks = std::vector<std::string_view>;

  size_t separator_length(std::string_view rest) const;
  void cut_at_separators(std::string_view text, Chunks& chunks) const;
  void cut_into_chunks(std::string_view text, Chunks& chunks) const;
  void count(std::span<const std::string_view> chunks);

  SharedSplitter splitter_;
  std::array<std::vector<std::string>, 256> separators_by_first_byte_;
  int threads_;
  std::vector<WordCounts> counts_by_thread_;
  size_t texts_seen_ = 0;
};

}  // namespace hotops::tokenizer
