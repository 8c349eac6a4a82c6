#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

namespace hotops {

// A requested number of threads, clamped to what the pool supports.
inline int usable_threads(int wanted) { return std::clamp(wanted, 1, 4096); }

// Calls body(begin, end) on disjoint ranges of at most `grain` items that cover [0, count), on up
// to `threads` threads, the caller's among them. If ranges throw, the earliest one's exception is
// rethrown. Calls may nest, come from many threads, and follow a fork.
void parallel_for(int64_t count, int64_t grain, int threads,
                  const std::function<void(int64_t, int64_t)>& body);

// The same, with body(begin, end, worker). Each thread has its own `worker`, below max(threads, 1).
void parallel_for(int64_t count, int64_t grain, int threads,
                  const std::function<void(int64_t, int64_t, int)>& body);

}  // namespace hotops
