#pragma once

#include <atomic>
#include <memory>

#include "core/tokenizer/packed_ids.h"

namespace hotops::tokenizer {

// Keeps the memory of the last large result that was dropped, for the next call to fill. Threads
// would otherwise spend up to a quarter of their time waiting for new pages.
class ResultRecycler : public std::enable_shared_from_this<ResultRecycler> {
 public:
  ResultRecycler() = default;
  ResultRecycler(const ResultRecycler&) = delete;
  ResultRecycler& operator=(const ResultRecycler&) = delete;
  ~ResultRecycler() { clear(); }

  // Empty. It has room only if that is likely to hold the ids of so much text.
  Buffer<TokenId> take(size_t text_length);

  // Trims the result. Its memory comes back when the last owner drops it, if this still exists.
  std::shared_ptr<PackedIds> lend(PackedIds packed, size_t text_length);

  void clear() {
    delete kept_.exchange(nullptr);
    density_ = 0;
  }

 private:
  std::atomic<PackedIds*> kept_ = nullptr;
  // The most ids for a unit of text of late, as too little room costs more than new pages do.
  std::atomic<double> density_ = 0;
};

}  // namespace hotops::tokenizer
