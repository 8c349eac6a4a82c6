#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/tokenizer/text/text.h"
#include "core/tokenizer/trainer/progress.h"
#include "core/tokenizer/trainer/word_counter.h"

namespace hotops::tokenizer {

struct BpeTrainerOptions {
  // Includes the special tokens and the 256 bytes. The result is smaller if the pairs run out.
  int64_t vocab_size = 0;
  // These get the first ids. Their occurrences in the texts are left out of training.
  std::vector<std::string> special_tokens;
  // A pair that occurs less often than this is never merged.
  int64_t min_frequency = 0;
  int threads = 1;
  // The regex that splits words, which must have a hand-written splitter. Empty means GPT-2's.
  std::string pattern{};
};

// Trains a byte-level BPE whose result doesn't depend on the number of threads, the batching or
// the order of the texts.
class BpeTrainer {
 public:
  // Throws std::invalid_argument for options that can't be met.
  explicit BpeTrainer(BpeTrainerOptions options);

  // Counts a batch's words, and keeps no reference to it.
  void add(std::span<const Text> texts, TrainingProgress progress) {
    counter_.add(texts, progress);
  }

  size_t texts_seen() const { return counter_.texts_seen(); }
  int64_t max_merges() const { return max_merges_; }

  // Learns from the texts added so far, forgets them, and returns the tokenizer.json.
  std::string finish(TrainingProgress progress);

 private:
  BpeTrainerOptions options_;
  int64_t max_merges_;
  WordCounter counter_;
};

}  // namespace hotops::tokenizer
