#include "core/tokenizer/team_cache.h"

#include <algorithm>
#include <utility>

namespace hotops::tokenizer {
namespace {

// A table's entries take their memory at once, so a vast budget is used only as words fill it.
size_t bytes_for(size_t text_length) {
  return 8 * std::bit_ceil(std::clamp<size_t>(text_length, 32 << 10, 4 << 20));
}

}  // namespace

std::shared_ptr<SharedWords> TeamCache::join(const SharedWords* full) {
  std::unique_lock lock(mutex_);
  const bool is_full = current_ && current_.get() == full;
  const size_t wanted = std::max(bytes_for(text_length_), (is_full ? 4 : 1) * current_bytes_);
  const size_t bytes = std::min(wanted, budget_bytes_);
  if (is_full || bytes > current_bytes_) {
    // If the allocation fails, the next call starts afresh.
    const bool grows = bytes > std::exchange(current_bytes_, 0);
    const std::shared_ptr<SharedWords> old = std::move(current_);
    current_ = std::make_shared<SharedWords>(bytes, grows ? old : nullptr);
    current_bytes_ = bytes;
  }
  std::shared_ptr<SharedWords> table = current_;
  lock.unlock();
  table->join();
  return table;
}

void TeamCache::add_to(CacheStats& stats) const {
  if (current_) current_->add_to(stats);
}

}  // namespace hotops::tokenizer
