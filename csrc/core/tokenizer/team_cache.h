#pragma once

#include <memory>
#include <mutex>

#include "core/tokenizer/shared_words.h"

namespace hotops::tokenizer {

// The word cache of the threads of one call. A full table is replaced by an empty one, and is freed
// once every thread has moved on.
class TeamCache {
 public:
  // A smaller table would be replaced so often that threads do better with one each.
  static constexpr size_t kLeastBytes = 8 << 20;

  explicit TeamCache(size_t budget_bytes);

  // The current table, ready for the calling thread. It isn't `full`.
  std::shared_ptr<SharedWords> join(const SharedWords* full = nullptr);

  // For when no thread is using it.
  void add_to(CacheStats& stats) const { current_->add_to(stats); }

 private:
  size_t budget_bytes_;
  size_t current_bytes_;
  std::mutex mutex_;
  std::shared_ptr<SharedWords> current_;
};

}  // namespace hotops::tokenizer
