// Hashes one layer's n-grams and copies their rows out of its table.
#pragma once

#include "core/ngram/hash.h"

namespace hotops::ngram {

struct Lookup {
  const void* table;  // contiguous; for the GPU, it may be pinned host memory
  int64_t table_rows;
  int64_t row_bytes;  // even
  void* output;       // [positions, width] rows
  int64_t* rows;      // [positions, width]; may be absent
};

// It asserts what hash_cuda does, and that the rows are in the table.
void lookup_cuda(const HashConstants& constants, const TokenBatch& batch, const Lookup& lookup,
                 Stream stream);

}  // namespace hotops::ngram
