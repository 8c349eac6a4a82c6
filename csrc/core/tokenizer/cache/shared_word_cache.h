#pragma once

#include <memory>
#include <mutex>

#include "core/tokenizer/cache/shared_word_table.h"

namespace hotops::tokenizer {

// The word cache that the worker threads of one call share. A full table is replaced by a larger
// one with the same words or, once the budget is reached, by an empty one. The old table is freed
// when its last thread has moved on, so several can exist briefly: at worst one for each thread.
class SharedWordCache {
 public:
  // With a smaller budget, tables are replaced so often that one cache for each thread is faster.
  static constexpr size_t kMinBytes = 8 << 20;

  explicit SharedWordCache(size_t budget_bytes) : budget_bytes_(std::bit_floor(budget_bytes)) {}

  // Call this before encoding, so that the table starts at a size that suits this much text.
  void size_for(size_t text_length) { text_length_ = text_length; }

  // Returns the current table, ready for the calling thread. If that is `full`, replaces it first.
  std::shared_ptr<SharedWordTable> attach(const SharedWordTable* full = nullptr);

  // Call this only while no thread is using the cache.
  void add_to(CacheStats& stats) const;

 private:
  size_t budget_bytes_;  // A power of two, so that each larger table has more entries.
  size_t text_length_ = 0;
  std::mutex mutex_;
  std::shared_ptr<SharedWordTable> current_;
};

}  // namespace hotops::tokenizer
