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

// How many ids to make room for. Untouched room costs only addresses.
size_t ample_room(size_t text_length);

// Encodes the parts on up to `threads` threads, and appends their ids in order. Returns where in
// `ids` each part starts. If parts throw, the earliest one's exception is rethrown.
// Ids that outgrow the room in `ids` are copied once more.
std::vector<size_t> encode_in_team(const TeamWork& work, ScratchPool& pool, int threads,
                                   Buffer<TokenId>& ids);

}  // namespace hotops::tokenizer
