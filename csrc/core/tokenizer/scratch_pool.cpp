#include "core/tokenizer/scratch_pool.h"

namespace hotops::tokenizer {
namespace {

// One huge document must not leave its buffers in the pool for good.
template <class... Items>
void drop_if_large(Buffer<Items>&... buffers) {
  constexpr size_t kKeptBytes = 1 << 20;
  const auto drop = []<class Item>(Buffer<Item>& buffer) {
    if (buffer.capacity() * sizeof(Item) > kKeptBytes) buffer = {};
  };
  (drop(buffers), ...);
}

}  // namespace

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
  return {new Scratch(cache_bytes_), {this}};
}

void ScratchPool::GiveBack::operator()(Scratch* scratch) const noexcept {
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
