// The checks of the hash's input that only the GPU can make.
#pragma once

#include <cassert>

#include "core/ngram/formula.h"

namespace hotops::ngram {

// Out of line, so that the kernel's loops hold no code for the message.
inline __device__ __noinline__ void reject_id() {
  assert(false && "ngram_hash: an id in input_ids or history is outside the vocabulary");
  __trap();
}

// Checks cu_seqlens, with its entries spread over the whole grid.
inline __device__ void check_boundaries(const TokenBatch& batch) {
  const int threads = blockDim.x * blockDim.y;
  const int64_t first = int64_t{blockIdx.x} * threads + threadIdx.y * blockDim.x + threadIdx.x;
  for (int64_t index = first; index <= batch.documents; index += int64_t{gridDim.x} * threads) {
    assert(is_valid_boundary(batch, index) &&
           "ngram_hash: cu_seqlens must rise from 0 to the number of positions");
  }
}

inline __device__ Head checked_head(const HashConstants& constants, int column) {
  assert(constants.primes[column] > 0 && "ngram_hash: primes must be positive");
  return read_head(constants, column);
}

}  // namespace hotops::ngram
