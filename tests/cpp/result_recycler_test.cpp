#include "core/tokenizer/parallel/result_recycler.h"

#include <gtest/gtest.h>

#include "core/common/parallel_for.h"

namespace hotops::tokenizer {
namespace {

constexpr size_t kText = 1'000'000;
constexpr size_t kIds = 200'000;

std::shared_ptr<PackedIds> result_of(ResultRecycler& recycler, size_t count = kIds,
                                     TokenId id = 7) {
  Buffer<TokenId> ids = recycler.take(kText);
  if (ids.capacity() == 0) ids.reserve(5 * count);
  ids.commit(std::fill_n(ids.make_room(count), count, id));
  return recycler.share({std::move(ids), {0, static_cast<int64_t>(count)}}, kText);
}

TEST(ResultRecycler, ReusesAResultOnlyAfterItIsDropped) {
  const auto recycler = std::make_shared<ResultRecycler>();
  auto result = result_of(*recycler);
  const TokenId* memory = result->ids.data();
  EXPECT_LE(result->ids.capacity(), kIds + kIds / 4);
  EXPECT_EQ(recycler->take(kText).capacity(), 0);
  result.reset();
  const Buffer<TokenId> ids = recycler->take(kText + kText / 10);
  EXPECT_EQ(ids.data(), memory);
  EXPECT_EQ(ids.size(), 0);
}

TEST(ResultRecycler, SkipsShortTextsAndFreesABufferThatIsTooSmall) {
  const auto recycler = std::make_shared<ResultRecycler>();
  result_of(*recycler);
  EXPECT_EQ(recycler->take(1000).capacity(), 0);
  EXPECT_GE(recycler->take(kText).capacity(), kIds);
  result_of(*recycler);
  EXPECT_EQ(recycler->take(2 * kText).capacity(), 0);
  EXPECT_EQ(recycler->take(kText).capacity(), 0);
}

TEST(ResultRecycler, RemembersAHighDensityForSeveralCalls) {
  const auto recycler = std::make_shared<ResultRecycler>();
  result_of(*recycler, 2 * kIds);
  result_of(*recycler);
  EXPECT_EQ(recycler->take(kText).capacity(), 0);
  for (int call = 0; call < 20; ++call) result_of(*recycler);
  EXPECT_GE(recycler->take(kText).capacity(), kIds);
}

TEST(ResultRecycler, DoesNotKeepAHugeResult) {
  const auto recycler = std::make_shared<ResultRecycler>();
  constexpr size_t kHuge = (16 << 20) + 1;
  EXPECT_EQ(result_of(*recycler, kHuge)->ids.capacity(), kHuge);
  EXPECT_EQ(recycler->take(kText / 2).capacity(), 0);
}

TEST(ResultRecycler, AResultMayOutliveTheRecycler) {
  const auto result = result_of(*std::make_shared<ResultRecycler>());
  EXPECT_EQ(std::ranges::count(result->ids.items(), 7), kIds);
}

TEST(ResultRecycler, NoTwoThreadsGetTheSameMemory) {
  const auto recycler = std::make_shared<ResultRecycler>();
  parallel_for(100, 1, 4, [&](int64_t call, int64_t /*end*/) {
    const auto id = static_cast<TokenId>(call);
    EXPECT_EQ(std::ranges::count(result_of(*recycler, kIds, id)->ids.items(), id), kIds);
  });
}

}  // namespace
}  // namespace hotops::tokenizer
