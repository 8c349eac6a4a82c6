// The n-gram hash of one position, shared by the CPU and CUDA kernels.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "core/common/divisor.h"
#include "core/ngram/hash.h"

namespace hotops::ngram {

// One value for a position and for each of those before it, newest first.
template <int kSpan>
using Window = std::array<uint64_t, kSpan>;

// Whether entry `index` of cu_seqlens is valid. Only a batch of one row may end in padding outside
// all documents. With more rows, a short cu_seqlens was probably meant for each row.
HOTOPS_HOST_DEVICE bool is_valid_boundary(const TokenBatch& batch, int64_t index) {
  const int64_t boundary = batch.cu_seqlens(0, index);
  if (index == 0 ? boundary != 0 : boundary < batch.cu_seqlens(0, index - 1)) return false;
  if (index < batch.documents) return true;
  return batch.rows == 1 ? boundary <= batch.positions() : boundary == batch.positions();
}

// The last document that starts at or before `position`; batch.documents for the padding after all.
HOTOPS_HOST_DEVICE int64_t find_document(const TokenBatch& batch, int64_t position) {
  int64_t first = 0;
  int64_t last = batch.documents;
  while (first < last) {
    const int64_t middle = last - (last - first) / 2;
    if (batch.cu_seqlens(0, middle) <= position) {
      first = middle;
    } else {
      last = middle - 1;
    }
  }
  return first;
}

// The compressed ids that `position` of the flattened batch hashes; zero beyond max_order.
// reject(id) is called for an id outside the vocabulary, and must not return.
template <int kSpan, class Reject>
HOTOPS_HOST_DEVICE Window<kSpan> read_window(const HashConstants& constants,
                                             const TokenBatch& batch, const Divisor& row_length,
                                             int64_t position, const Reject& reject) {
  auto row = static_cast<int64_t>(row_length.quotient(position));
  int64_t column = position - row * batch.length;
  int64_t sequence = row;
  int64_t earlier = column;  // how many ids of the sequence precede the position
  bool visible = true;
  if (batch.cu_seqlens) {
    sequence = find_document(batch, position);
    earlier = sequence == 0 ? position : position - batch.cu_seqlens(0, sequence);
    visible = sequence < batch.documents;
  }

  // Load all ids before mapping any, so that the loads can overlap.
  std::array<int64_t, kSpan> ids{};
  for (int back = 0; back < kSpan; ++back) {
    if (back >= constants.max_order) continue;
    int64_t& id = ids[back] = constants.pad_id;
    if (back <= earlier) {
      visible = visible && (!batch.mask || batch.mask(row, column) != 0);
      if (visible) id = batch.ids(row, column);
      if (--column < 0) {
        column = batch.length - 1;
        --row;
      }
    } else if (visible && batch.history) {
      id = batch.history(sequence, constants.max_order - 1 - (back - earlier));
    }
  }

  Window<kSpan> window{};
  bool ended = false;
  for (int back = 0; back < kSpan; ++back) {
    if (back >= constants.max_order) continue;
    const int64_t id = ended ? constants.pad_id : ids[back];
    if (id < 0 || id >= constants.vocab_size) reject(id);
    ended = constants.pad_is_eos && back > 0 && id == constants.pad_id;
    window[back] = constants.token_map != nullptr ? constants.token_map[id] : id;
  }
  return window;
}

// The multipliers of a group of heads, (layer, order index) flattened; zero beyond its order.
template <int kSpan>
HOTOPS_HOST_DEVICE Window<kSpan> read_multipliers(const HashConstants& constants, int group) {
  const int64_t layer = group / constants.order_count;
  const int order = constants.orders[group % constants.order_count];
  Window<kSpan> multipliers{};
  for (int back = 0; back < kSpan; ++back) {
    if (back < order) multipliers[back] = constants.multipliers[layer * constants.max_order + back];
  }
  return multipliers;
}

template <int kSpan>
HOTOPS_HOST_DEVICE uint64_t mix(const Window<kSpan>& ids, const Window<kSpan>& multipliers) {
  uint64_t mixed = 0;
  for (int back = 0; back < kSpan; ++back) mixed ^= ids[back] * multipliers[back];
  return mixed;
}

// A head's part of its layer's table.
struct Head {
  Divisor prime;
  uint64_t offset;

  template <bool kNarrow = false>
  HOTOPS_HOST_DEVICE int64_t table_row(uint64_t mixed) const {
    const uint64_t remainder = kNarrow ? prime.narrow_remainder(mixed) : prime.remainder(mixed);
    return static_cast<int64_t>(remainder + offset);
  }
};

HOTOPS_HOST_DEVICE Head read_head(const HashConstants& constants, int column) {
  return {Divisor(constants.primes[column]), static_cast<uint64_t>(constants.offsets[column])};
}

// Calls run(std::integral_constant) with a span that holds max_order. Released models use 3 and 4.
template <class Run>
void with_span(int max_order, const Run& run) {
  if (max_order <= 3) {
    run(std::integral_constant<int, 3>{});
  } else if (max_order == 4) {
    run(std::integral_constant<int, 4>{});
  } else {
    run(std::integral_constant<int, kMaxOrder>{});
  }
}

}  // namespace hotops::ngram
