#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "core/tokenizer/pre_tokenizers/pre_tokenizer.h"
#include "core/tokenizer/word_encoder.h"

namespace hotops::tokenizer {

// Short passages end to end, with a WordEncoder::kTokenMark for each added token among them.
struct GatheredPassages {
  Buffer<char> text;
  Buffer<uint64_t> starts;
  Buffer<TokenId> tokens;

  void clear() {
    text.clear();
    starts.clear();
    tokens.clear();
  }
};

// All that one thread writes to while it encodes.
struct Scratch {
  Scratch(size_t cache_bytes, size_t step_count) : words(cache_bytes), steps(step_count) {}

  WordEncoder words;
  Buffer<char> utf8;
  std::array<PieceStorage, 2> normalized;
  std::vector<StepScratch> steps;
  GatheredPassages gathered;
  Buffer<uint64_t> word_starts;
  Buffer<uint64_t> model_workspace;
  Buffer<TokenId> held_ids;
};

// Lends scratches, so that caches stay warm from call to call without being shared. It has no lock
// that a fork could leave held: a child merely lacks the scratches that were on loan.
class ScratchPool {
 public:
  struct GiveBack {
    ScratchPool* pool;
    void operator()(Scratch* scratch) const noexcept;
  };
  using Loan = std::unique_ptr<Scratch, GiveBack>;

  ScratchPool(size_t cache_bytes, size_t steps)
      : cache_bytes_(cache_bytes), steps_(steps), shared_words_(cache_bytes) {}
  ScratchPool(const ScratchPool&) = delete;
  ScratchPool& operator=(const ScratchPool&) = delete;
  ~ScratchPool() { clear(); }

  // The threads of one call are a team, whose members learn words from each other.
  Loan borrow(bool in_team = false);

  // Both see only the scratches that are not on loan.
  CacheStats stats();
  void clear();

 private:
  Scratch* take_idle();

  size_t cache_bytes_;
  size_t steps_;
  SharedWords shared_words_;
  std::array<std::atomic<Scratch*>, 256> idle_{};
};

}  // namespace hotops::tokenizer
