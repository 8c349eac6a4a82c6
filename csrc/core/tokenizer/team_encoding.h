#pragma once

#include <vector>

#include "core/tokenizer/scratch_pool.h"

namespace hotops::tokenizer {

// Appends one part's ids, with a scratch that no other thread has.
using EncodePart = FunctionRef<void(size_t part, Scratch& scratch, Buffer<TokenId>& ids)>;

struct TeamWork {
  size_t parts;
  size_t text_length;  // of all the parts
  EncodePart encode;
};

// Encodes the parts on up to `threads` threads, and appends their ids in order. Returns where in
// `ids` each part starts. If parts throw, the earliest one's exception is rethrown.
std::vector<size_t> encode_in_team(const TeamWork& work, ScratchPool& pool, int threads,
                                   Buffer<TokenId>& ids);

}  // namespace hotops::tokenizer
