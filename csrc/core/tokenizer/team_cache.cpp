#include "core/tokenizer/team_cache.h"

namespace hotops::tokenizer {
namespace {

// A table's entries take their memory at once, so a vast budget is reached in steps.
constexpr size_t kMostFirstBytes = 32 << 20;

}  // namespace

TeamCache::TeamCache(size_t budget_bytes)
    : budget_bytes_(budget_bytes),
      current_bytes_(std::min(budget_bytes, kMostFirstBytes)),
      current_(std::make_shared<SharedWords>(current_bytes_)) {}

std::shared_ptr<SharedWords> TeamCache::join(const SharedWords* full) {
  std::unique_lock lock(mutex_);
  if (current_.get() == full) {
    const size_t bytes = std::min(2 * current_bytes_, budget_bytes_);
    current_ = std::make_shared<SharedWords>(bytes);
    current_bytes_ = bytes;
  }
  std::shared_ptr<SharedWords> table = current_;
  lock.unlock();
  table->join();
  return table;
}

}  // namespace hotops::tokenizer
