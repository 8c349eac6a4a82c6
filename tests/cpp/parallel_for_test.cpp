#include "core/common/parallel_for.h"

#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <limits>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace hotops {
namespace {

TEST(ParallelFor, CountsBelowOneMeanTheCallerAlone) {
  for (const int threads : {0, -1, std::numeric_limits<int>::min()}) {
    int64_t items = 0;
    parallel_for(100, 1, threads, [&](int64_t begin, int64_t end, int worker) {
      EXPECT_EQ(worker, 0);
      items += end - begin;
    });
    EXPECT_EQ(items, 100);
  }
}

TEST(ParallelFor, VisitsEveryItemOnce) {
  for (const int threads : {0, 1, 3, 16}) {
    for (const int64_t count : {0, 1, 19, 989}) {
      std::vector<int> visits(count);
      parallel_for(count, 7, threads, [&](int64_t begin, int64_t end) {
        EXPECT_LE(end - begin, 7);
        for (int64_t i = begin; i < end; ++i) ++visits[i];
      });
      EXPECT_EQ(visits, std::vector<int>(count, 1));
    }
  }
}

TEST(ParallelFor, GivesEachThreadItsOwnWorker) {
  constexpr int kThreads = 5;
  for (int call = 0; call < 20; ++call) {
    std::latch all_arrived(kThreads);
    std::vector<int> visits(kThreads);
    parallel_for(kThreads, 1, kThreads, [&](int64_t /*begin*/, int64_t /*end*/, int worker) {
      ++visits.at(worker);
      all_arrived.arrive_and_wait();
    });
    EXPECT_EQ(visits, std::vector<int>(kThreads, 1));
  }
}

TEST(ParallelFor, NestsAndServesSeveralCallers) {
  std::atomic<int> visits = 0;
  const auto inner = [&](int64_t /*begin*/, int64_t /*end*/) { ++visits; };
  const auto outer = [&](int64_t /*begin*/, int64_t /*end*/) { parallel_for(7, 1, 3, inner); };
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int call = 0; call < 100; ++call) parallel_for(5, 1, 4, outer);
    });
  }
  callers.clear();
  EXPECT_EQ(visits, 4 * 100 * 5 * 7);
}

TEST(ParallelFor, RethrowsTheEarliestFailure) {
  try {
    parallel_for(1000, 1, 4, [](int64_t begin, int64_t /*end*/) {
      if (begin >= 111) throw std::runtime_error(std::to_string(begin));
    });
    FAIL() << "nothing was thrown";
  } catch (const std::runtime_error& error) {
    EXPECT_STREQ(error.what(), "111");
  }
}

}  // namespace
}  // namespace hotops
