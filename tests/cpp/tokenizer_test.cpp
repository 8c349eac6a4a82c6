#include "core/tokenizer/tokenizer.h"

#include <gtest/gtest.h>

#include "core/tokenizer/pipeline/scratch_pool.h"
#include "tokenizer_samples.h"

namespace hotops::tokenizer {
namespace {

std::vector<int64_t> widened(const Buffer<TokenId>& ids) {
  return {ids.data(), ids.data() + ids.size()};
}

TEST(Tokenizer, EncodesAndDecodesWithoutTorch) {
  const Tokenizer tokenizer(tiny_json(), 1 << 20);
  const std::vector<int64_t> ids = widened(tokenizer.encode(std::string_view("abc ab<end>")));
  EXPECT_EQ(ids, (std::vector<int64_t>{257, ' ', 256, 258}));
  EXPECT_EQ(tokenizer.detokenizer().decode(ids, false), "abc ab<end>");
  EXPECT_EQ(tokenizer.detokenizer().decode(ids, true), "abc ab");
}

TEST(Tokenizer, ThreadsAndCachesChangeNoId) {
  std::mt19937 random(0);
  // Allocations of the exact size, so that a sanitizer sees any read past a text's end.
  std::vector<std::vector<char>> storage;
  std::vector<Text> texts;
  for (int i = 0; i < 3000; ++i) {
    const std::string text = random_text(random, random() % 200);
    storage.emplace_back(text.begin(), text.end());
    texts.emplace_back(std::string_view(storage.back().data(), text.size()));
  }
  const PackedIds expected = Tokenizer(tiny_json(), 0).encode_packed(texts, 1);
  for (const size_t cache_bytes : {300, 1 << 14, 1 << 24}) {
    const PackedIds packed = Tokenizer(tiny_json(), cache_bytes).encode_packed(texts, 4);
    EXPECT_EQ(widened(packed.ids), widened(expected.ids));
    EXPECT_EQ(packed.offsets, expected.offsets);
  }
}

// A fresh result's capacity follows from its size, so a larger capacity proves reuse.
TEST(Tokenizer, EncodeSharedReusesADroppedResult) {
  const std::string text(1000, 'c');
  const std::vector<Text> texts(1000, std::string_view(text));
  const auto fewer = std::span(texts).first(950);
  const Tokenizer tokenizer(tiny_json(), 1 << 20);
  const size_t room = tokenizer.encode_shared(texts, 3)->ids.capacity();
  EXPECT_EQ(tokenizer.encode_shared(fewer, 3)->ids.capacity(), room);
  tokenizer.drop_scratches();
  EXPECT_LT(tokenizer.encode_shared(fewer, 3)->ids.capacity(), room);

  auto json = nlohmann::json::parse(tiny_json());
  json["truncation"] = {{"max_length", 500}, {"strategy", "LongestFirst"}, {"stride", 0}};
  EXPECT_EQ(Tokenizer(json.dump(), 0).encode_shared(texts, 3)->ids.capacity(), 500'000);
}

TEST(Tokenizer, SplitsAHugeTextAcrossThreads) {
  std::mt19937 random(0);
  std::string text;
  while (text.size() < 3'000'000) text += random_text(random, 100);
  const Tokenizer tokenizer(tiny_json(), SharedWordCache::kMinBytes);
  const std::vector<TokenId> traced = tokenizer.trace(std::string_view(text)).ids;
  const std::vector<int64_t> expected(traced.begin(), traced.end());
  for (const int threads : {1, 2, 5}) {
    EXPECT_EQ(widened(tokenizer.encode(std::string_view(text), {}, threads)), expected);
  }
}

TEST(Tokenizer, EncodesABatchWithHugeTextsInParallel) {
  std::mt19937 random(0);
  std::vector<std::string> strings(600);
  for (size_t i = 0; i < strings.size(); ++i) {
    const size_t size = i % 250 == 100 ? 1'000'000 : i % 7 * 500;
    while (strings[i].size() < size) strings[i] += random_text(random, 100);
  }
  std::vector<Text> texts;
  texts.reserve(strings.size());
  for (const std::string_view text : strings) texts.emplace_back(text);
  const PackedIds alone = Tokenizer(tiny_json(), 0).encode_packed(texts, 1);
  for (const size_t cache_bytes : {0, 4096, 1 << 25}) {
    const PackedIds shared = Tokenizer(tiny_json(), cache_bytes).encode_packed(texts, 9);
    EXPECT_EQ(shared.offsets, alone.offsets);
    EXPECT_TRUE(std::ranges::equal(shared.ids.items(), alone.ids.items()));
  }
}

TEST(ScratchPool, LendsAScratchAgainAfterAnException) {
  ScratchPool pool(0, 0);
  const auto fail_with_a_loan = [&] {
    const ScratchPool::Loan loan = pool.borrow();
    loan->utf8.push_back('x');
    throw std::runtime_error("failed");
  };
  EXPECT_THROW(fail_with_a_loan(), std::runtime_error);
  const ScratchPool::Loan used = pool.borrow();
  EXPECT_EQ(used->utf8.size(), 1);
  EXPECT_EQ(pool.borrow()->utf8.size(), 0);
}

}  // namespace
}  // namespace hotops::tokenizer
