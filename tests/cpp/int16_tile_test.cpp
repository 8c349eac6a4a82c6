#include "core/pq/int16_tile.h"

#include <gtest/gtest.h>

#include <random>

namespace hotops::pq {
namespace {

TEST(Int16Tile, EveryKernelGivesTheExactScores) {
  std::mt19937 random(0);
  const auto draw = [&]<class T>(T largest, int count) {
    std::vector<T> values(count);
    std::uniform_real_distribution<float> uniform(-largest, largest);
    for (T& value : values) value = static_cast<T>(uniform(random));
    return values;
  };
  for (const int pairs : {1, 2, 19, 64}) {
    const auto rows = draw(int16_t{2800}, kTileRows * pairs * 2);
    const auto panel = draw(int16_t{2800}, kPanelVectors * pairs * 2);
    const auto row_scales = draw(1e-3F, kTileRows), limits = draw(1.F, kTileRows);
    const auto scales = draw(1e-3F, kPanelVectors), offsets = draw(1.F, kPanelVectors);
    for (const TileKernel kernel : tile_kernels()) {
      TileScores out;
      kernel({pairs, rows.data(), row_scales.data(), limits.data(), panel.data(), scales.data(),
              offsets.data()},
             out);
      for (int row = 0; row < kTileRows; ++row) {
        for (int v = 0; v < kPanelVectors; ++v) {
          int64_t dot = 0;
          for (int i = 0; i < 2 * pairs; ++i) {
            dot += rows[row * pairs * 2 + i] * panel[(i / 2 * kPanelVectors + v) * 2 + i % 2];
          }
          // The volatile keeps the last multiply from being fused with the subtraction.
          const volatile float product = static_cast<float>(dot) * scales[v] * row_scales[row];
          const float score = offsets[v] - product;
          ASSERT_EQ(out.scores[row][v], score);
          ASSERT_EQ((out.hits[row] >> v & 1) != 0, score <= limits[row]);
        }
      }
    }
  }
}

}  // namespace
}  // namespace hotops::pq
