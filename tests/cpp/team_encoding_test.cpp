#include "core/tokenizer/team_encoding.h"

#include <gtest/gtest.h>

#include <thread>

namespace hotops::tokenizer {
namespace {

constexpr size_t kParts = 300;

// Every fifth part is empty. No two ids of a call are equal.
void append_part(size_t part, Buffer<TokenId>& ids) {
  for (size_t i = 0; i < part % 5 * 3000; ++i) ids.push_back(static_cast<TokenId>(part << 16 | i));
}

void expect_in_order(size_t text_length, int threads, ScratchPool& pool, EncodePart encode) {
  Buffer<TokenId> ids;
  Buffer<TokenId> expected;
  ids.push_back(-7);
  expected.push_back(-7);
  std::vector<size_t> starts;
  for (size_t part = 0; part < kParts; ++part) {
    starts.push_back(expected.size());
    append_part(part, expected);
  }
  ids.make_room(ample_room(text_length));
  EXPECT_EQ(encode_in_team({kParts, text_length, encode}, pool, threads, ids), starts);
  EXPECT_TRUE(std::ranges::equal(ids.items(), expected.items()));
}

const auto kEncodePlainly = [](size_t part, Scratch& /*scratch*/, Buffer<TokenId>& ids) {
  append_part(part, ids);
};

TEST(TeamEncoding, KeepsTheOrderWhetherNoneSomeOrAllIdsFitTheRoom) {
  ScratchPool pool(0, 0);
  for (const size_t text_length : {0, 700'000, 10'000'000}) {
    for (const int threads : {1, 2, 7, 400}) {
      expect_in_order(text_length, threads, pool, kEncodePlainly);
    }
  }
}

TEST(TeamEncoding, TakesLittleMemoryForAVastTextOfFewIds) {
  ScratchPool pool(size_t{1} << 40, 0);
  for (const int threads : {1, 2}) expect_in_order(size_t{1} << 42, threads, pool, kEncodePlainly);
  EXPECT_LE(pool.stats().bytes, 24 << 20);  // The team's first table has 16 MiB.
}

TEST(TeamEncoding, NoThreadWaitsForAnEarlierPart) {
  ScratchPool pool(0, 0);
  std::atomic<size_t> finished = 0;
  expect_in_order(10'000'000, 3, pool, [&](size_t part, Scratch&, Buffer<TokenId>& ids) {
    while (part == 11 && finished < kParts - 1) std::this_thread::yield();
    append_part(part, ids);
    ++finished;
  });
}

TEST(TeamEncoding, AFailedCallLeavesNoIdsForTheNext) {
  ScratchPool pool(0, 0);
  const auto fail = [](size_t part, Scratch& /*scratch*/, Buffer<TokenId>& ids) {
    append_part(part, ids);
    if (part >= 21) throw std::invalid_argument(std::to_string(part));
  };
  Buffer<TokenId> ids;
  try {
    encode_in_team({kParts, 10'000'000, fail}, pool, 4, ids);
    FAIL();
  } catch (const std::invalid_argument& error) {
    EXPECT_STREQ(error.what(), "21");
  }
  expect_in_order(10'000'000, 4, pool, kEncodePlainly);
}

}  // namespace
}  // namespace hotops::tokenizer
