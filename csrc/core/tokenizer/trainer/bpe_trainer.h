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
  // Special tokens and the 256 bytes included. The result is smaller if the pairs run out.
  int64_t vocab_size = 0;
  // They take the first ids. Nothing is learned from them where they occur in the texts.
  std::vector<std::string> special_tokens;
  // No pair is merged that occurs less often.
  int64_t min_frequency = 0;
  int threads = 1;
};

// Learns a byte-level BPE over the words of GPT-2's splitter. The result doesn't depend on the
// threads, the batches or the order of the texts.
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
