#pragma once

#include <array>
#include <memory>

#include "core/common/object_pool.h"
#include "core/tokenizer/cache/word_encoder.h"
#include "core/tokenizer/pre_tokenizers/pre_tokenizer.h"

namespace hotops::tokenizer {

// Short chunks, concatenated. Each added token between them is one WordEncoder::kTokenPlaceholder
// byte in `text` and one id in `tokens`.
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

// The buffers and word cache that one thread writes to while it encodes.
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

// A pool of scratches and shared word caches, which keeps them warm from call to call. A Loan
// returns its object to the pool when it is destroyed.
class ScratchPool {
 public:
  struct ReturnToPool {
    ScratchPool* pool;
    void operator()(Scratch* scratch) const noexcept;
    void operator()(SharedWordCache* cache) const noexcept { pool->shared_caches_.put(cache); }
  };
  using Loan = std::unique_ptr<Scratch, ReturnToPool>;
  using SharedCacheLoan = std::unique_ptr<SharedWordCache, ReturnToPool>;

  ScratchPool(size_t cache_bytes, size_t steps) : cache_bytes_(cache_bytes), steps_(steps) {}

  Loan borrow();
  // Null if `cache_bytes` is too small for a shared cache.
  SharedCacheLoan borrow_shared_cache();

  // These two skip the objects that are on loan.
  CacheStats stats();
  void clear();

 private:
  size_t cache_bytes_;
  size_t steps_;
  ObjectPool<Scratch> scratches_;
  ObjectPool<SharedWordCache> shared_caches_;
};

}  // namespace hotops::tokenizer
