#pragma once

#include <vector>

#include "core/tokenizer/pipeline/scratch_pool.h"

namespace hotops::tokenizer {

// Appends one task's ids, with a scratch that no other thread has.
using EncodeTask = FunctionRef<void(size_t task, Scratch& scratch, Buffer<TokenId>& ids)>;

struct ParallelWork {
  size_t tasks;
  size_t text_length;  // of all the tasks
  EncodeTask encode;
};

// How many ids to make room for. Untouched room costs only addresses.
size_t estimated_capacity(size_t text_length);

// Encodes the tasks on up to `threads` threads, and appends their ids in order. Returns where in
// `ids` each task starts. If tasks throw, the earliest one's exception is rethrown.
// Ids that outgrow the room in `ids` are copied once more.
std::vector<size_t> encode_in_parallel(const ParallelWork& work, ScratchPool& pool, int threads,
                                       Buffer<TokenId>& ids);

}  // namespace hotops::tokenizer
