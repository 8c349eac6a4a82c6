#pragma once

#include <atomic>
#include <memory>

#include "core/tokenizer/packed_ids.h"

namespace hotops::tokenizer {

// Keeps the buffer of the last large result that was dropped, for the next call to reuse. Without
// it, worker threads spend up to a quarter of their time in page faults.
class ResultRecycler : public std::enable_shared_from_this<ResultRecycler> {
 public:
  ResultRecycler() = default;
  ResultRecycler(const ResultRecycler&) = delete;
  ResultRecycler& operator=(const ResultRecycler&) = delete;
  ~ResultRecycler() { clear(); }

  // Returns an empty buffer: the recycled one, if it is likely to be large enough for this text.
  Buffer<TokenId> take(size_t text_length);

  // Trims the result's excess capacity. When its last owner drops it, the buffer returns to this
  // recycler, if that still exists.
  std::shared_ptr<PackedIds> share(PackedIds packed, size_t text_length);

  void clear() {
    delete kept_.exchange(nullptr);
    density_ = 0;
  }

 private:
  std::atomic<PackedIds*> kept_ = nullptr;
  // The recent peak of ids per character. It errs high, because outgrowing a buffer costs more than
  // page faults do: that call can take 40% longer.
  std::atomic<double> density_ = 0;
};

}  // namespace hotops::tokenizer
