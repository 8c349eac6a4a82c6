#include "core/nn/dropout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/common/philox.h"

namespace hotops::nn {
namespace {

using Words = std::array<uint32_t, 4>;

// Enough for several threads, and no multiple of a Philox call's eight values.
constexpr int64_t kCount = 500'003;

Words words_of(const PhiloxBits& bits) { return std::bit_cast<Words>(bits); }

std::vector<float> dropped(const std::vector<float>& input, double probability, int64_t seed,
                           int threads = 1) {
  std::vector<float> output(input.size(), NAN);
  dropout_cpu(input.data(), output.data(), std::ssize(input), probability, seed, threads);
  return output;
}

// Random123's known answers. It lists 32-bit words, the lowest first.
TEST(Philox, GivesThePublishedAnswers) {
  EXPECT_EQ(words_of(philox(0, 0, 0)), (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(words_of(philox(UINT64_MAX, UINT64_MAX, UINT64_MAX)),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(words_of(philox(0x299f31d0'a4093822, 0x85a308d3'243f6a88, 0x03707344'13198a2e)),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

// The first answer above, in halves: e8d5 6627 c58d e169 ac4c bc57 dbd8 9b00.
TEST(Dropout, KeepsAValueWhoseSixteenBitsReachTheThreshold) {
  const std::vector<float> ones(8, 1);
  EXPECT_EQ(dropped(ones, 0.5, 0), (std::vector<float>{2, 0, 2, 2, 2, 2, 2, 2}));
  EXPECT_EQ(dropped(ones, 0.75, 0), (std::vector<float>{4, 0, 4, 4, 0, 0, 4, 0}));
  EXPECT_GT(dropped(ones, 0x6627 / 0x1p16, 0)[1], 0);
  EXPECT_EQ(dropped(ones, 0x6628 / 0x1p16, 0)[1], 0);
}

TEST(Dropout, GivesTheSameBitsOnAnyNumberOfThreads) {
  std::vector<float> input(kCount);
  std::iota(input.begin(), input.end(), 1.F);
  const std::vector<float> expected = dropped(input, 0.3, 7);
  for (const int threads : {2, 3, 16}) EXPECT_EQ(dropped(input, 0.3, 7, threads), expected);
  EXPECT_NE(dropped(input, 0.3, 8), expected);
}

TEST(Dropout, KeepsItsShareAndScalesIt) {
  for (const double probability : {0.001, 0.1, 0.5, 0.9, 0.999}) {
    SCOPED_TRACE(probability);
    const std::vector<float> output = dropped(std::vector<float>(kCount, 1), probability, 7);
    const int64_t kept = std::ranges::count(output, static_cast<float>(1 / (1 - probability)));
    EXPECT_EQ(kept + std::ranges::count(output, 0.F), kCount);
    const double deviation = std::sqrt(probability * (1 - probability) / kCount);
    EXPECT_NEAR(static_cast<double>(kept) / kCount, 1 - probability, 5 * deviation);
  }
}

TEST(Dropout, KeepsAllAtZeroAndNothingAtOne) {
  const std::vector<float> ones(kCount, 1);
  EXPECT_EQ(dropped(ones, 0, 7), ones);
  EXPECT_EQ(dropped(ones, 1, 7), std::vector<float>(kCount, 0));
}

TEST(Dropout, AShorterInputGetsTheMasksStartAndNoMore) {
  const std::vector<float> ones(24, 1);
  for (const int64_t count : {0, 1, 7, 8, 9, 19}) {
    std::vector<float> expected = dropped(ones, 0.5, 7);
    std::fill(expected.begin() + count, expected.end(), -1.F);
    std::vector<float> output(ones.size(), -1);
    dropout_cpu(ones.data(), output.data(), count, 0.5, 7, 1);
    EXPECT_EQ(output, expected);
  }
}

}  // namespace
}  // namespace hotops::nn
