#include "core/tokenizer/parallel/parallel_encoding.h"

#include <gtest/gtest.h>

#include <thread>

namespace hotops::tokenizer {
namespace {

constexpr size_t kTasks = 300;

// Every fifth task is empty. No two ids of a call are equal.
void append_task(size_t task, Buffer<TokenId>& ids) {
  for (size_t i = 0; i < task % 5 * 3000; ++i) ids.push_back(static_cast<TokenId>(task << 16 | i));
}

void expect_in_order(size_t text_length, int threads, ScratchPool& pool, EncodeTask encode) {
  Buffer<TokenId> ids;
  Buffer<TokenId> expected;
  ids.push_back(-7);
  expected.push_back(-7);
  std::vector<size_t> starts;
  for (size_t task = 0; task < kTasks; ++task) {
    starts.push_back(expected.size());
    append_task(task, expected);
  }
  ids.make_room(estimated_capacity(text_length));
  EXPECT_EQ(encode_in_parallel({kTasks, text_length, encode}, pool, threads, ids), starts);
  EXPECT_TRUE(std::ranges::equal(ids.items(), expected.items()));
}

const auto kEncodePlainly = [](size_t task, Scratch& /*scratch*/, Buffer<TokenId>& ids) {
  append_task(task, ids);
};

TEST(ParallelEncoding, KeepsTheOrderForAnyReservedCapacity) {
  ScratchPool pool(0, 0);
  for (const size_t text_length : {0, 700'000, 10'000'000}) {
    for (const int threads : {1, 2, 7, 400}) {
      expect_in_order(text_length, threads, pool, kEncodePlainly);
    }
  }
}

TEST(ParallelEncoding, TakesLittleMemoryForAHugeTextOfFewIds) {
  ScratchPool pool(size_t{1} << 40, 0);
  for (const int threads : {1, 2}) expect_in_order(size_t{1} << 42, threads, pool, kEncodePlainly);
  EXPECT_LE(pool.stats().bytes, 24 << 20);  // The first shared table has 16 MiB.
}

TEST(ParallelEncoding, NoThreadWaitsForAnEarlierTask) {
  ScratchPool pool(0, 0);
  std::atomic<size_t> finished = 0;
  expect_in_order(10'000'000, 3, pool, [&](size_t task, Scratch&, Buffer<TokenId>& ids) {
    while (task == 11 && finished < kTasks - 1) std::this_thread::yield();
    append_task(task, ids);
    ++finished;
  });
}

TEST(ParallelEncoding, AFailedCallLeavesNoIdsForTheNext) {
  ScratchPool pool(0, 0);
  const auto fail = [](size_t task, Scratch& /*scratch*/, Buffer<TokenId>& ids) {
    append_task(task, ids);
    if (task >= 21) throw std::invalid_argument(std::to_string(task));
  };
  Buffer<TokenId> ids;
  try {
    encode_in_parallel({kTasks, 10'000'000, fail}, pool, 4, ids);
    FAIL();
  } catch (const std::invalid_argument& error) {
    EXPECT_STREQ(error.what(), "21");
  }
  expect_in_order(10'000'000, 4, pool, kEncodePlainly);
}

}  // namespace
}  // namespace hotops::tokenizer
