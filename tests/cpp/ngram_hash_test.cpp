#include <gtest/gtest.h>

#include <random>
#include <stdexcept>
#include <vector>

#include "core/common/divisor.h"
#include "core/ngram/four_heads.h"

namespace hotops::ngram {
namespace {

using Values = std::vector<int64_t>;

TEST(Divisor, EqualsHardwareDivision) {
  std::mt19937_64 random(0);
  const uint64_t top = uint64_t{1} << 63;
  std::vector<uint64_t> values = {
      1, 2, 3, 646403, 0x7FFFFFFF, 0x80000000, 0x80000001, 0xFFFFFFFF, 0x100000000, top - 25, top};
  for (int shift = 1; shift < 64; ++shift) values.push_back(random() >> shift | 1);
  for (const uint64_t value : values) {
    const Divisor divisor(value);
    std::vector<uint64_t> dividends = {0, top - 1, top, ~uint64_t{0}};
    for (int i = 0; i < 200; ++i) {
      const uint64_t multiple = random() / value * value;
      dividends.insert(dividends.end(), {random(), multiple - 1, multiple, multiple + 1});
    }
    for (const uint64_t dividend : dividends) {
      ASSERT_EQ(divisor.quotient(dividend), dividend / value) << dividend << " / " << value;
      ASSERT_EQ(divisor.remainder(dividend), dividend % value) << dividend << " % " << value;
      if (!divisor.is_narrow()) continue;
      ASSERT_EQ(divisor.narrow_remainder(dividend), dividend % value) << dividend << " % " << value;
      const auto low = static_cast<uint32_t>(dividend);
      const auto multiple = static_cast<uint32_t>(low / value * value);
      for (const uint32_t each : {low, multiple - 1, multiple}) {
        ASSERT_EQ(divisor.narrow_quotient(each), each / value) << each << " / " << value;
      }
    }
  }
}

TEST(FourHeads, EqualHardwareDivision) {
  std::mt19937_64 random(0);
  const Values offsets = {0, 7, int64_t{1} << 40, int64_t{1} << 62};
  for (int shift = 34; shift < 64; ++shift) {
    const Values primes = {shift - 33, 646403, static_cast<int64_t>(random() >> shift) + 1,
                           FourHeads::kLargestPrime - (shift - 34)};
    const FourHeads heads(primes.data(), offsets.data());
    for (int i = 0; i < 2000; ++i) {
      const uint64_t prime = primes[i % 4];
      const uint64_t multiple = random() / prime * prime;
      for (const uint64_t mixed : {random(), multiple - 1, multiple, multiple + prime / 2,
                                   uint64_t{0} - static_cast<uint64_t>(i)}) {
        Values rows(4);
        heads.write_rows(Limbs(mixed), rows.data());
        for (int head = 0; head < 4; ++head) {
          ASSERT_EQ(rows[head], mixed % primes[head] + offsets[head]) << mixed;
        }
      }
    }
  }
}

// Trigrams whose multipliers give each id four bits, so that a hash spells its window in hex,
// oldest id first. The pad id is 0xF.
class SpelledHash : public testing::Test {
 protected:
  Values hash(const Values& ids, int64_t rows, TokenBatch batch = {}, int threads = 1) const {
    batch.rows = rows;
    batch.length = static_cast<int64_t>(ids.size()) / rows;
    batch.ids = {.data = ids.data(), .row_stride = batch.length};
    const HashConstants constants{.multipliers = multipliers_.data(),
                                  .primes = &prime_,
                                  .offsets = &offset_,
                                  .vocab_size = 16,
                                  .pad_id = 0xF,
                                  .pad_is_eos = pad_is_eos_,
                                  .orders = {3},
                                  .order_count = 1,
                                  .max_order = 3,
                                  .layers = 1,
                                  .heads = 1};
    Values table_rows(ids.size());
    hash_cpu(constants, batch, table_rows.data(), threads);
    return table_rows;
  }

  bool pad_is_eos_ = false;

 private:
  Values multipliers_ = {0x1, 0x10, 0x100};
  int64_t prime_ = 4099;
  int64_t offset_ = 0;
};

TEST_F(SpelledHash, PadsBeforeEachRow) {
  EXPECT_EQ(hash({1, 2, 3, 4, 5, 6}, 2), (Values{0xFF1, 0xF12, 0x123, 0xFF4, 0xF45, 0x456}));
}

TEST_F(SpelledHash, ReadsHistoryOldestFirst) {
  const Values history = {7, 8};
  EXPECT_EQ(hash({1, 2, 3}, 1, {.history = {.data = history.data()}}),
            (Values{0x781, 0x812, 0x123}));
}

TEST_F(SpelledHash, StartsEachDocumentAfresh) {
  const Values boundaries = {0, 2, 2, 5};
  EXPECT_EQ(hash({1, 2, 3, 4, 5, -1}, 1, {.documents = 3, .cu_seqlens = {boundaries.data()}}),
            (Values{0xFF1, 0xF12, 0xFF3, 0xF34, 0x345, 0xFFF}));
}

TEST_F(SpelledHash, HidesAMaskedPositionAndAllBeforeIt) {
  const std::vector<uint8_t> mask = {1, 0, 1, 1};
  EXPECT_EQ(hash({1, -100, 3, 4}, 1, {.mask = {.data = mask.data(), .element_bytes = 1}}),
            (Values{0xFF1, 0xFFF, 0xFF3, 0xF34}));
}

TEST_F(SpelledHash, HidesWhatPrecedesAnEarlierEndOfText) {
  EXPECT_EQ(hash({1, 2, 0xF, 3}, 1), (Values{0xFF1, 0xF12, 0x12F, 0x2F3}));
  pad_is_eos_ = true;
  EXPECT_EQ(hash({1, 2, 0xF, 3}, 1), (Values{0xFF1, 0xF12, 0x12F, 0xFF3}));
}

TEST_F(SpelledHash, RejectsIdsOutsideTheVocabulary) {
  EXPECT_THROW(hash({1, 16}, 1), std::out_of_range);
  EXPECT_THROW(hash({-1, 1}, 1), std::out_of_range);
}

TEST_F(SpelledHash, IsTheSameOnAnyNumberOfThreads) {
  std::mt19937 random(0);
  Values ids(size_t{3} * 170001);
  for (int64_t& id : ids) id = static_cast<int64_t>(random() % 16);
  EXPECT_EQ(hash(ids, 3, {}, 1), hash(ids, 3, {}, 5));
}

}  // namespace
}  // namespace hotops::ngram
