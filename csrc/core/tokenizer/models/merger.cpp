#include "core/tokenizer/models/merger.h"

#include <functional>

namespace hotops::tokenizer {

void Merger::merge_by_heap(TokenId* ids, size_t count, Buffer<uint64_t>& workspace) const {
  // A token's length is stored at its first and its last symbol, which links it to both neighbours.
  // A merge takes one candidate and adds two, so the heap never holds more than 2 * count.
  uint64_t* lengths = workspace.make_room(3 * count);
  uint64_t* heap = lengths + count;
  uint64_t* heap_end = heap;
  const auto rank_at = [&](size_t i) {
    const bool has_pair = ids[i] != kNoToken && i + lengths[i] < count;
    return has_pair ? rank_of(ids[i], ids[i + lengths[i]]) : kNoMerge;
  };
  const auto offer = [&](size_t i) {
    const Rank rank = rank_at(i);
    if (rank == kNoMerge) return;
    *heap_end++ = candidate(rank, i);
    std::push_heap(heap, heap_end, std::greater());
  };

  std::fill_n(lengths, count, 1);
  for (size_t i = 0; i < count; ++i) offer(i);
  while (heap_end != heap) {
    std::pop_heap(heap, heap_end--, std::greater());
    const auto rank = static_cast<Rank>(*heap_end >> 32);
    const size_t at = static_cast<uint32_t>(*heap_end);
    if (rank_at(at) != rank) continue;  // A neighbouring merge came first.

    const size_t absorbed = at + lengths[at];
    const size_t length = lengths[at] + lengths[absorbed];
    ids[at] = merges_[rank].merged;
    ids[absorbed] = kNoToken;
    lengths[at] = lengths[at + length - 1] = length;
    offer(at);
    if (at > 0) offer(at - lengths[at - 1]);
  }
}

}  // namespace hotops::tokenizer
