#pragma once

#include <cstdint>
#include <functional>

namespace hotops {

// Calls body(begin, end) on disjoint ranges of at most `grain` items that cover [0, count), on up
// to `threads` threads, the caller's among them. If ranges throw, the earliest one's exception is
// rethrown. No thread outlives the call, so a fork between calls is safe.
void parallel_for(int64_t count, int64_t grain, int threads,
                  const std::function<void(int64_t, int64_t)>& body);

}  // namespace hotops
