#include "core/tokenizer/scratch_pool.h"

namespace hotops::tokenizer {
namespace {

// A thread looks here first, and so gets back the scratch that its core's caches hold.
size_t home_slot() {
  static std::atomic<size_t> threads_seen;
  thread_local const size_t home = threads_seen++;
  return home;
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

ScratchPool::Loan ScratchPool::borrow(bool in_team) {
  Scratch* idle = take_idle();
  Loan loan(idle != nullptr ? idle : new Scratch(cache_bytes_, steps_), {this});
  loan->words.share_with(in_team && shared_words_.is_on() ? &shared_words_ : nullptr);
  return loan;
}

Scratch* ScratchPool::take_idle() {
  for (size_t i = 0, home = home_slot(); i < idle_.size(); ++i) {
    auto& slot = idle_[(home + i) % idle_.size()];
    if (slot.load(std::memory_order_relaxed) == nullptr) continue;
    if (Scratch* scratch = slot.exchange(nullptr)) return scratch;
  }
  return nullptr;
}

void ScratchPool::GiveBack::operator()(Scratch* scratch) const noexcept {
  scratch->words.drop_large_buffers();
  drop_if_large(scratch->utf8, scratch->word_starts, scratch->model_workspace, scratch->held_ids);
  for (PieceStorage& storage : scratch->normalized) drop_if_large(storage.text, storage.origins);
  for (StepScratch& step : scratch->steps) {
    drop_if_large(step.storage.text, step.storage.origins, step.word_starts);
  }
  for (size_t i = 0, home = home_slot(); i < pool->idle_.size(); ++i) {
    auto& slot = pool->idle_[(home + i) % pool->idle_.size()];
    Scratch* vacant = nullptr;
    if (slot.compare_exchange_strong(vacant, scratch)) return;
  }
  delete scratch;
}

}  // namespace hotops::tokenizer
