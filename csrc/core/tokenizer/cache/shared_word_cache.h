#pragma once

#include <memory>
#include <mutex>

#include "core/tokenizer/cache/shared_word_table.h"

namespace hotops::tokenizer {

// The word cache of the threads of one call. A full table is replaced by a larger one with its
// words or, at the end of the budget, by an empty one. It is freed once every thread has moved on.
class SharedWordCache {
 public:
  // A smaller table would be replaced so often that threads do better with one each.
  static constexpr size_t kLeastBytes = 8 << 20;

  explicit SharedWordCache(size_t budget_bytes) : budget_bytes_(std::bit_floor(budget_bytes)) {}

  // Before a call: spares the table the steps by which it would grow over that much text.
  void expect(size_t text_length) { text_length_ = text_length; }

  // The current table, ready for the calling thread. It isn't `full`.
  std::shared_ptr<SharedWordTable> join(const SharedWordTable* full = nullptr);

  // For when no thread is using it.
  void add_to(CacheStats& stats) const;

 private:
  size_t budget_bytes_;  // A power of two, so that each larger table has more entries.
  size_t text_length_ = 0;
  std::mutex mutex_;
  std::shared_ptr<SharedWordTable> current_;
};

}  // namespace hotops::tokenizer
