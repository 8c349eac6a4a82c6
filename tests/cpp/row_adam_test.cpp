#include "core/optim/row_adam.h"

#include <gtest/gtest.h>

#include <limits>
#include <map>

namespace hotops::optim {
namespace {

// How often each result comes in 256 draws, on average over all the random numbers.
std::map<float, int> roundings(float value, DType type) {
  std::map<float, int> counts;
  for (uint32_t bits = 0; bits < 256 * 256; ++bits) {
    ++counts[round_stochastically(value, type, bits)];
  }
  for (auto& [result, count] : counts) {
    EXPECT_EQ(count % 256, 0);
    count /= 256;
  }
  return counts;
}

TEST(StochasticRounding, PicksTheNeighboursInProportion) {
  using Counts = std::map<float, int>;
  EXPECT_EQ(roundings(1 + 0x1p-9F, DType::kBFloat16), (Counts{{1, 192}, {1 + 0x1p-7F, 64}}));
  EXPECT_EQ(roundings(-1 - 0x1p-12F, DType::kFloat16), (Counts{{-1, 192}, {-1 - 0x1p-10F, 64}}));
  EXPECT_EQ(roundings(2 - 0x1p-8F, DType::kBFloat16), (Counts{{2 - 0x1p-7F, 128}, {2, 128}}));
  EXPECT_EQ(roundings(0x1p-27F, DType::kFloat16), (Counts{{0, 224}, {0x1p-24F, 32}}));
}

TEST(StochasticRounding, KeepsWhatTheTypeHolds) {
  for (const DType type : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    for (const float value : {0.F, -3.5F, 0x1p-20F, std::numeric_limits<float>::infinity()}) {
      EXPECT_EQ(roundings(value, type), (std::map<float, int>{{value, 256}}));
    }
  }
}

}  // namespace
}  // namespace hotops::optim
