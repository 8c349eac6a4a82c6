#include <gtest/gtest.h>

#include <latch>
#include <thread>

#include "core/tokenizer/cache/word_encoder.h"

namespace hotops::tokenizer {
namespace {

// Distinct words that cover short and long keys, and inline and overflowing ids.
std::string nth_word(size_t n) { return std::to_string(n) + std::string(n % 20, 'x'); }

// Encodes a word with a fake model whose ids are the word's bytes, and returns the ids as a string.
std::string round_trip(WordEncoder& encoder, const std::string& word) {
  std::vector<uint64_t> starts(word.size() / kBlockBytes + 1);
  starts.back() = uint64_t{1} << word.size() % kBlockBytes;
  const auto on_misses = [](auto missed, Buffer<TokenId>& found, std::span<size_t> ends) {
    for (const char byte : missed[0]) found.push_back(byte);
    ends[0] = found.size();
  };
  Buffer<TokenId> ids;
  encoder.encode({word, starts, nullptr}, ids, on_misses);
  return {ids.data(), ids.data() + ids.size()};
}

template <class Cache>
CacheStats stats_of(const Cache& cache) {
  CacheStats stats;
  cache.add_to(stats);
  return stats;
}

// The threads start together.
void on_four_threads(SharedWordCache& shared_cache, FunctionRef<void(WordEncoder&)> work) {
  std::array<std::jthread, 4> threads;
  std::latch start(threads.size());
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      WordEncoder encoder(0);
      encoder.attach(shared_cache);
      start.arrive_and_wait();
      work(encoder);
    });
  }
  for (std::jthread& thread : threads) thread.join();
}

TEST(WordCache, StaysWithinItsBudgetOnEndlessDistinctWords) {
  constexpr size_t kBudget = 600'000;
  WordEncoder encoder(kBudget);
  for (size_t i = 0; i < 200'000; ++i) {
    ASSERT_EQ(round_trip(encoder, nth_word(i)), nth_word(i));
    ASSERT_LE(stats_of(encoder).bytes, kBudget);
  }
  EXPECT_GT(stats_of(encoder).bytes, kBudget / 2);
  EXPECT_EQ(stats_of(encoder).misses, 200'000);
}

TEST(SharedWordCache, OneThreadsWordsAreHitsForTheOthers) {
  constexpr size_t kWords = 5000;
  SharedWordCache shared_cache(SharedWordCache::kMinBytes);
  WordEncoder first(0);
  first.attach(shared_cache);
  for (size_t i = 0; i < kWords; ++i) round_trip(first, nth_word(i));
  on_four_threads(shared_cache, [](WordEncoder& encoder) {
    for (size_t i = 0; i < kWords; ++i) ASSERT_EQ(round_trip(encoder, nth_word(i)), nth_word(i));
    EXPECT_EQ(stats_of(encoder).misses, 0);
  });
  EXPECT_EQ(stats_of(shared_cache).entries, kWords);
}

TEST(SharedWordCache, ThreadsRaceForTheSameWordsWhileTablesAreReplaced) {
  constexpr size_t kBudget = 1 << 20;  // It grows once, and is then emptied.
  constexpr size_t kWords = 20'000;
  // The entries fill first, and then the overflow.
  for (const size_t padding : {0, 100}) {
    SharedWordCache shared_cache(kBudget);
    std::atomic<size_t> turns = 0;
    std::atomic<size_t> misses = 0;
    on_four_threads(shared_cache, [&](WordEncoder& encoder) {
      for (size_t turn = turns++; turn < 8 * kWords; turn = turns++) {
        const std::string word = std::to_string(turn / 8) + std::string(padding, 'x');
        ASSERT_EQ(round_trip(encoder, word), word);
      }
      misses += stats_of(encoder).misses;
    });
    EXPECT_LT(misses, 5 * kWords);
    EXPECT_LE(stats_of(shared_cache).bytes, kBudget);
  }
}

TEST(SharedWordCache, LeavesOutAWordThatIsTooLong) {
  SharedWordCache shared_cache(SharedWordCache::kMinBytes);
  WordEncoder encoder(0);
  encoder.attach(shared_cache);
  for (const size_t excess : {0, 1, 0, 1}) {
    const std::string word(CachedWord::kMaxWordBytes + excess, 'a');
    EXPECT_EQ(round_trip(encoder, word), word);
  }
  EXPECT_EQ(stats_of(encoder).misses, 3);
  EXPECT_EQ(stats_of(shared_cache).entries, 1);
}

TEST(SharedWordCache, SizesItsTableForTheTextAndGrowsUpToItsBudget) {
  SharedWordCache shared_cache(size_t{64} << 20);
  shared_cache.size_for(40'000);
  EXPECT_EQ(shared_cache.attach()->entries().size_bytes(), 256 << 10);
  shared_cache.size_for(size_t{1} << 40);
  std::shared_ptr<SharedWordTable> table = shared_cache.attach();
  for (const size_t mebibytes : {16, 32, 32}) {
    EXPECT_EQ(table->entries().size_bytes(), mebibytes << 20);
    const std::shared_ptr<SharedWordTable> full = table;
    table = shared_cache.attach(full.get());
    EXPECT_NE(table, full);
    EXPECT_EQ(shared_cache.attach(full.get()), table);
  }
}

TEST(SharedWordCache, DoesNotCopyAFullTableIntoOneOfItsOwnSize) {
  SharedWordCache shared_cache(size_t{15} << 20);
  shared_cache.size_for(1 << 20);
  WordEncoder encoder(0);
  encoder.attach(shared_cache);
  round_trip(encoder, "word");
  shared_cache.attach(/*full=*/shared_cache.attach().get());
  EXPECT_EQ(stats_of(shared_cache).entries, 0);
}

TEST(SharedWordCache, KeepsItsWordsAsItGrows) {
  constexpr size_t kWords = 20'000;
  SharedWordCache shared_cache(size_t{1} << 40);
  WordEncoder encoder(0);
  encoder.attach(shared_cache);
  for (size_t i = 0; i < 2 * kWords; ++i) {
    ASSERT_EQ(round_trip(encoder, nth_word(i % kWords)), nth_word(i % kWords));
  }
  EXPECT_EQ(stats_of(encoder).misses, kWords);
  EXPECT_EQ(stats_of(shared_cache).entries, kWords);
}

TEST(SharedWordCache, TellsAWordOfNulBytesFromAnEmptyEntry) {
  SharedWordCache shared_cache(SharedWordCache::kMinBytes);
  WordEncoder encoder(0);
  encoder.attach(shared_cache);
  for (size_t i = 0; i < 40; ++i) {
    const std::string word(1 + i % 20, '\0');
    EXPECT_EQ(round_trip(encoder, word), word);
  }
}

TEST(SharedWordTable, TellsApartLongWordsWithTheSameKey) {
  const std::string word(20, 'a');
  const WordKey key = WordKey::of_long(word);
  const std::array<TokenId, 2> ids{3, 4};
  SharedWordTable shared(4096);
  shared.attach();
  ASSERT_TRUE(shared.insert(std::array{CachedWord{word, key, ids}}));
  EXPECT_TRUE(std::ranges::equal(shared.find(word, key).value_or(std::span<TokenId>()), ids));
  EXPECT_FALSE(shared.find(std::string(20, 'b'), key));
}

}  // namespace
}  // namespace hotops::tokenizer
