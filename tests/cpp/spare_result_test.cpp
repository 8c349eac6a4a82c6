#include "core/tokenizer/spare_result.h"

#include <gtest/gtest.h>

#include "core/common/parallel_for.h"

namespace hotops::tokenizer {
namespace {

constexpr size_t kText = 1'000'000;
constexpr size_t kIds = 200'000;

std::shared_ptr<PackedIds> result_of(SpareResult& spare, size_t count = kIds, TokenId id = 7) {
  Buffer<TokenId> ids = spare.take(kText);
  if (ids.capacity() == 0) ids.reserve(5 * count);
  ids.commit(std::fill_n(ids.make_room(count), count, id));
  return spare.lend({std::move(ids), {0, static_cast<int64_t>(count)}}, kText);
}

TEST(SpareResult, ComesBackOnlyWhenItIsDropped) {
  const auto spare = std::make_shared<SpareResult>();
  auto result = result_of(*spare);
  const TokenId* memory = result->ids.data();
  EXPECT_LE(result->ids.capacity(), kIds + kIds / 4);
  EXPECT_EQ(spare->take(kText).capacity(), 0);
  result.reset();
  const Buffer<TokenId> ids = spare->take(kText + kText / 10);
  EXPECT_EQ(ids.data(), memory);
  EXPECT_EQ(ids.size(), 0);
}

TEST(SpareResult, IsKeptFromAShortTextAndDroppedForAFarLongerOne) {
  const auto spare = std::make_shared<SpareResult>();
  result_of(*spare);
  EXPECT_EQ(spare->take(1000).capacity(), 0);
  EXPECT_GE(spare->take(kText).capacity(), kIds);
  result_of(*spare);
  EXPECT_EQ(spare->take(2 * kText).capacity(), 0);
  EXPECT_EQ(spare->take(kText).capacity(), 0);
}

TEST(SpareResult, ExpectsDenseTextToReturnForAWhile) {
  const auto spare = std::make_shared<SpareResult>();
  result_of(*spare, 2 * kIds);
  result_of(*spare);
  EXPECT_EQ(spare->take(kText).capacity(), 0);
  for (int call = 0; call < 20; ++call) result_of(*spare);
  EXPECT_GE(spare->take(kText).capacity(), kIds);
}

TEST(SpareResult, KeepsNoVastResult) {
  const auto spare = std::make_shared<SpareResult>();
  constexpr size_t kVast = (16 << 20) + 1;
  EXPECT_EQ(result_of(*spare, kVast)->ids.capacity(), kVast);
  EXPECT_EQ(spare->take(kText / 2).capacity(), 0);
}

TEST(SpareResult, AResultOutlivesIt) {
  const auto result = result_of(*std::make_shared<SpareResult>());
  EXPECT_EQ(std::ranges::count(result->ids.items(), 7), kIds);
}

TEST(SpareResult, NoTwoThreadsGetTheSameMemory) {
  const auto spare = std::make_shared<SpareResult>();
  parallel_for(100, 1, 4, [&](int64_t call, int64_t /*end*/) {
    const auto id = static_cast<TokenId>(call);
    EXPECT_EQ(std::ranges::count(result_of(*spare, kIds, id)->ids.items(), id), kIds);
  });
}

}  // namespace
}  // namespace hotops::tokenizer
