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

ScratchPool::~ScratchPool() {
  for (auto& slot : idle_) delete slot.load();
}

ScratchPool::Loan ScratchPool::borrow() {
  for (auto& slot : idle_) {
    if (slot.load(std::memory_order_relaxed) == nullptr) continue;
    if (Scratch* scratch = slot.exchange(nullptr)) return {scratch, {this}};
  }
  return {new Scratch(cache_bytes_), {this}};
}

void ScratchPool::GiveBack::operator()(Scratch* scratch) const noexcept {
  drop_if_large(scratch->utf8, scratch->segment, scratch->word_starts, scratch->model_workspace);
  for (auto& slot : pool->idle_) {
    Scratch* vacant = nullptr;
    if (slot.compare_exchange_strong(vacant, scratch)) return;
  }
  delete scratch;
}

}  // namespace hotops::tokenizer
