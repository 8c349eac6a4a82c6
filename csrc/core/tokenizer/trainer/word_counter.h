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
  // `separators` are cut out of the texts, leftmost and then longest first. None is empty.
  WordCounter(SharedSplitter splitter, std::span<const std::string> separators, int threads);

  // Throws std::invalid_argument, with its number in the stream, for a text that isn't Unicode.
  void add(std::span<const Text> texts, TrainingProgress progress);

  size_t texts_seen() const { return texts_seen_; }

  // The counts so far, which the counter then forgets.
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
