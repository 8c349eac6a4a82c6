#pragma once

#include <array>
#include <memory>

#include "core/common/shelf.h"
#include "core/tokenizer/cache/word_encoder.h"
#include "core/tokenizer/pre_tokenizers/pre_tokenizer.h"

namespace hotops::tokenizer {

// Short chunks end to end, with a WordEncoder::kTokenMark for each added token among them.
struct GatheredChunks {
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
  GatheredChunks gathered;
  Buffer<uint64_t> word_starts;
  Buffer<uint64_t> model_workspace;
  Buffer<TokenId> held_ids;
};

// Lends scratches and teams' caches, so that they stay warm from call to call.
class ScratchPool {
 public:
  struct GiveBack {
    ScratchPool* pool;
    void operator()(Scratch* scratch) const noexcept;
    void operator()(SharedWordCache* cache) const noexcept { pool->shared_caches_.put(cache); }
  };
  using Loan = std::unique_ptr<Scratch, GiveBack>;
  using SharedCacheLoan = std::unique_ptr<SharedWordCache, GiveBack>;

  ScratchPool(size_t cache_bytes, size_t steps) : cache_bytes_(cache_bytes), steps_(steps) {}

  Loan borrow();
  // Null if the budget is too small to share.
  SharedCacheLoan borrow_shared_cache();

  // Both see only what is not on loan.
  CacheStats stats();
  void clear();

 private:
  size_t cache_bytes_;
  size_t steps_;
  Shelf<Scratch> scratches_;
  Shelf<SharedWordCache> shared_caches_;
};

}  // namespace hotops::tokenizer
