#include "core/common/parallel_for.h"

#include <gtest/gtest.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace hotops {
namespace {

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
