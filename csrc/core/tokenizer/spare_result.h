#pragma once

#include <atomic>
#include <memory>

#include "core/tokenizer/framing.h"

namespace hotops::tokenizer {

// Keeps the memory of the last large result that was dropped, for the next call to fill. Threads
// would otherwise spend up to a quarter of their time waiting for new pages.
class SpareResult : public std::enable_shared_from_this<SpareResult> {
 public:
  SpareResult() = default;
  SpareResult(const SpareResult&) = delete;
  SpareResult& operator=(const SpareResult&) = delete;
  ~SpareResult() { clear(); }

  // Empty. It has room only if that is likely to hold the ids of so much text.
  Buffer<TokenId> take(size_t text_length);

  // Trims the result. Its memory comes back when the last owner drops it, if this still exists.
  std::shared_ptr<PackedIds> lend(PackedIds packed, size_t text_length);

  void clear() { delete kept_.exchange(nullptr); }

 private:
  struct Result {
    PackedIds packed;
    size_t text_length;
  };

  std::atomic<Result*> kept_ = nullptr;
};

}  // namespace hotops::tokenizer
