#include "core/common/parallel_for.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "core/common/portability.h"

namespace hotops {

void parallel_for(int64_t count, int64_t grain, int threads,
                  const std::function<void(int64_t, int64_t)>& body) {
  if (count <= 0) return;
  grain = std::clamp<int64_t>(grain, 1, count);

  std::atomic<int64_t> next{0};
  std::mutex failure_mutex;
  std::exception_ptr failure;
  int64_t failure_begin = count;
  const auto work = [&] {
    for (int64_t begin = next.fetch_add(grain); begin < count; begin = next.fetch_add(grain)) {
      try {
        body(begin, std::min(begin + grain, count));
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

  {
    std::vector<std::jthread> helpers;
    const int64_t workers = std::min<int64_t>(threads, ceil_div(count, grain));
    for (int64_t i = 1; i < workers; ++i) helpers.emplace_back(work);
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace hotops
