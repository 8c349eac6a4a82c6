#include "core/tokenizer/scratch_pool.h"

namespace hotops::tokenizer {

CacheStats ScratchPool::stats() {
  CacheStats stats;
  std::vector<Loan> loans;
  for (auto& slot : idle_) {
    Loan loan(slot.exchange(nullptr), {this});
    if (!loan) continue;
    loan->words.add_to(stats);
    loans.push_back(std::move(loan));
  }
  stats.scratches = loans.size();
  return stats;
}

void ScratchPool::clear() {
  for (auto& slot : idle_) delete slot.exchange(nullptr);
}

ScratchPool::Loan ScratchPool::borrow() {
  for (auto& slot : idle_) {
    if (slot.load(std::memory_order_relaxed) == nullptr) continue;
    if (Scratch* scratch = slot.exchange(nullptr)) return {scratch, {this}};
  }
  return {new Scratch(cache_bytes_, steps_), {this}};
}

void ScratchPool::GiveBack::operator()(Scratch* scratch) const noexcept {
  scratch->words.drop_large_buffers();
  drop_if_large(scratch->utf8, scratch->word_starts, scratch->model_workspace);
  for (PieceStorage& storage : scratch->normalized) drop_if_large(storage.text, storage.origins);
  for (StepScratch& step : scratch->steps) {
    drop_if_large(step.storage.text, step.storage.origins, step.word_starts);
  }
  for (auto& slot : pool->idle_) {
    Scratch* vacant = nullptr;
    if (slot.compare_exchange_strong(vacant, scratch)) return;
  }
  delete scratch;
}

}  // namespace hotops::tokenizer
