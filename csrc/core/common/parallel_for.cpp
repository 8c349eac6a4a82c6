#include "core/common/parallel_for.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>

#include "core/common/portability.h"
#include "core/common/thread_pool.h"

namespace hotops {

void parallel_for(int64_t count, int64_t grain, int threads,
                  const std::function<void(int64_t, int64_t)>& body) {
  parallel_for(count, grain, threads,
               [&](int64_t begin, int64_t end, int /*worker*/) { body(begin, end); });
}

void parallel_for(int64_t count, int64_t grain, int threads,
                  const std::function<void(int64_t, int64_t, int)>& body) {
  if (count <= 0) return;
  grain = std::clamp<int64_t>(grain, 1, count);

  std::atomic<int64_t> next{0};
  std::atomic<int> arrivals{0};
  std::mutex failure_mutex;
  std::exception_ptr failure;
  int64_t failure_begin = count;
  const auto work = [&] {
    const int worker = arrivals++;
    for (int64_t begin = next.fetch_add(grain); begin < count; begin = next.fetch_add(grain)) {
      try {
        body(begin, std::min(begin + grain, count), worker);
      } catch (...) {
        next.store(count);
        const std::lock_guard lock(failure_mutex);
        if (begin < failure_begin) {
          failure = std::current_exception();
          failure_begin = begin;
        }
      }
    }
  };

  const auto workers =
      static_cast<int>(std::min<int64_t>(usable_threads(threads), ceil_div(count, grain)));
  run_on_workers(workers - 1, work);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace hotops
