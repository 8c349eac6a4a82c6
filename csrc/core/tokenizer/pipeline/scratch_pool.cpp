#include "core/tokenizer/pipeline/scratch_pool.h"

namespace hotops::tokenizer {

CacheStats ScratchPool::stats() {
  CacheStats stats;
  scratches_.for_each([&](const Scratch& scratch) {
    scratch.words.add_to(stats);
    ++stats.scratches;
  });
  shared_caches_.for_each([&](const SharedWordCache& cache) { cache.add_to(stats); });
  return stats;
}

void ScratchPool::clear() {
  scratches_.clear();
  shared_caches_.clear();
}

ScratchPool::Loan ScratchPool::borrow() {
  Scratch* idle = scratches_.take();
  return {idle != nullptr ? idle : new Scratch(cache_bytes_, steps_), {this}};
}

ScratchPool::SharedCacheLoan ScratchPool::borrow_shared_cache() {
  if (cache_bytes_ < SharedWordCache::kMinBytes) return {};
  SharedWordCache* idle = shared_caches_.take();
  return {idle != nullptr ? idle : new SharedWordCache(cache_bytes_), {this}};
}

void ScratchPool::ReturnToPool::operator()(Scratch* scratch) const noexcept {
  scratch->words.finish_call();
  drop_if_large(scratch->utf8, scratch->word_starts, scratch->model_workspace, scratch->held_ids);
  for (PieceStorage& storage : scratch->normalized) drop_if_large(storage.text, storage.origins);
  for (StepScratch& step : scratch->steps) {
    drop_if_large(step.storage.text, step.storage.origins, step.word_starts);
  }
  pool->scratches_.put(scratch);
}

}  // namespace hotops::tokenizer
