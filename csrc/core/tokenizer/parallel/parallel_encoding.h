#pragma once

#include <vector>

#include "core/tokenizer/pipeline/scratch_pool.h"

namespace hotops::tokenizer {

// Appends one task's ids to `ids`. The scratch belongs to the calling thread.
using EncodeTask = FunctionRef<void(size_t task, Scratch& scratch, Buffer<TokenId>& ids)>;

struct ParallelWork {
  size_t tasks;
  size_t text_length;  // Summed over all tasks.
  EncodeTask encode;
};

// How many ids to reserve for this much text. It errs high, since untouched pages cost nothing.
size_t estimated_capacity(size_t text_length);

// Runs the tasks on up to `threads` worker threads and appends their ids in task order. Returns
// each task's offset in `ids`. If tasks throw, the earliest task's exception is rethrown. Ids that
// exceed the capacity of `ids` are buffered and copied at the end.
std::vector<size_t> encode_in_parallel(const ParallelWork& work, ScratchPool& pool, int threads,
                                       Buffer<TokenId>& ids);

}  // namespace hotops::tokenizer
