#include "core/tokenizer/cache/shared_word_cache.h"

#include <algorithm>
#include <utility>

namespace hotops::tokenizer {
namespace {

// A table's pages are all touched at once, so cap the initial size. A larger budget is used only as
// words fill it.
size_t bytes_for(size_t text_length) {
  return 8 * std::bit_ceil(std::clamp<size_t>(text_length, 32 << 10, 4 << 20));
}

}  // namespace

std::shared_ptr<SharedWordTable> SharedWordCache::attach(const SharedWordTable* full) {
  std::unique_lock lock(mutex_);
  const bool is_full = current_ && current_.get() == full;
  // Half of a table's budget is for its entries.
  const size_t current_bytes = current_ ? 2 * current_->entries().size_bytes() : 0;
  const size_t wanted = std::max(bytes_for(text_length_), (is_full ? 4 : 1) * current_bytes);
  const size_t bytes = std::min(wanted, budget_bytes_);
  const bool grows = bytes > current_bytes;
  if (is_full || grows) {
    // If the allocation fails, the next call starts afresh.
    const std::shared_ptr<SharedWordTable> old = std::move(current_);
    current_ = std::make_shared<SharedWordTable>(bytes, grows ? old : nullptr);
  }
  std::shared_ptr<SharedWordTable> table = current_;
  lock.unlock();
  table->attach();
  return table;
}

void SharedWordCache::add_to(CacheStats& stats) const {
  if (current_) current_->add_to(stats);
}

}  // namespace hotops::tokenizer
