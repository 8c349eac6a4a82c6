// One small file for each kind of model. They are also the fuzzer's seeds.
#include <gtest/gtest.h>

#include <fstream>
#include <sstream>
#include <thread>

#include "check_tokenizer.h"
#include "core/common/portability.h"
#include "core/tokenizer/cache/shared_word_cache.h"
#include "core/tokenizer/tokenizer.h"
#include "tokenizer_samples.h"

namespace hotops::tokenizer {
namespace {

using Ids = std::vector<int64_t>;

constexpr std::string_view kText = "ab abc 中国.";
constexpr EncodeOptions kBare{.add_special_tokens = false, .file_lengths = false};

// A file's name, and the ids and decoded text that Hugging Face's tokenizers 0.23 gives for kText.
struct Seed {
  std::string name;
  Ids ids;
  std::string decoded;
};

std::vector<Seed> seeds() {
  return {
      {"byte_bpe",
       {263, 256, 220, 257, 220, 260, 161, 249, 121, 13, 263},
       "<end>ab abc 中国.<end>"},
      {"byte_bpe_split", {256, 220, 257, 220, 260, 161, 249, 121, 13}, "ab abc 中国."},
      {"fallback_bpe", {1, 12, 13, 2, 8, 9, 10, 0}, "<s> ab abc 中<unk>"},
      {"affixed_bpe", {9, 10, 0, 0, 0}, "ab abc <unk><unk><unk>"},
      {"word_piece",
       {1, 3, 3, 6, 7, 0, 8, 1, 0, 0, 0, 0, 0, 0, 0, 0},
       "<s> ab abc 中 <unk>. <s> <unk> <unk> <unk> <unk> <unk> <unk> <unk> <unk>"},
      {"unigram", {1, 6, 2, 3, 7, 2, 8, 0}, "<s> ab abc 中国<unk>"},
      {"word_level", {2, 3, 0, 4}, "ababc<unk> "},
  };
}

Ids widened(std::span<const TokenId> ids) { return {ids.begin(), ids.end()}; }

class EachModel : public testing::TestWithParam<Seed> {
 protected:
  static std::string json() {
    std::ostringstream content;
    content << std::ifstream(HOTOPS_FUZZ_SEEDS "/" + GetParam().name + ".json").rdbuf();
    return content.str();
  }

  void TearDown() override { set_portable_only(false); }

  std::mt19937 random_{0};
};

TEST_P(EachModel, MatchesHuggingFaceIdsAndText) {
  const Tokenizer tokenizer(json(), 1 << 20);
  EXPECT_EQ(widened(tokenizer.encode(kText).items()), GetParam().ids);
  EXPECT_EQ(tokenizer.detokenizer().decode(GetParam().ids, false), GetParam().decoded);
}

TEST_P(EachModel, PassesTheFuzzersChecks) {
  auto file = nlohmann::json::parse(json());
  for (int round = 0; round < 30; ++round) {
    ASSERT_TRUE(check_tokenizer(file.dump()));
    file["text"] = random_text(random_, random_() % 300);
  }
}

TEST_P(EachModel, RefusesAFileThatIsCutShort) {
  const std::string whole = json();
  for (size_t size = 0; size < whole.rfind('}'); size += 7) {
    ASSERT_FALSE(check_tokenizer(std::string_view(whole).substr(0, size))) << size;
  }
}

// trace() uses neither the word cache nor any fast path, so it serves as the reference.
TEST_P(EachModel, SplitsAHugeTextAcrossThreads) {
  std::string text;
  while (text.size() < 400'000) text += random_text(random_, 100);
  std::erase(text, '<');  // Remove the added tokens, so that only chunk boundaries divide the text.
  const Tokenizer tokenizer(json(), 1 << 16);
  const Ids expected = widened(tokenizer.trace(std::string_view(text)).ids);
  for (const int threads : {1, 2, 5}) {
    set_portable_only(threads == 2);
    const Buffer<TokenId> ids = tokenizer.encode(std::string_view(text), kBare, threads);
    EXPECT_TRUE(widened(ids.items()) == expected) << threads << " threads";
  }
}

TEST_P(EachModel, ServesManyCallersAtOnce) {
  std::vector<std::string> storage(1000);
  for (std::string& text : storage) text = random_text(random_, random_() % 200);
  const std::vector<std::string_view> views(storage.begin(), storage.end());
  const std::vector<Text> texts(views.begin(), views.end());
  const PackedIds expected = Tokenizer(json(), 0).encode_packed(texts, 1);
  const Ids ids = widened(expected.ids.items());

  const Tokenizer small(json(), 1 << 14);
  const Tokenizer large(json(), SharedWordCache::kMinBytes);
  const std::string decoded = small.detokenizer().decode(ids, false);
  const auto call = [&](const Tokenizer* tokenizer, int threads) {
    const Tokenizer& shared = *tokenizer;
    const PackedIds packed = shared.encode_packed(texts, threads);
    EXPECT_TRUE(widened(packed.ids.items()) == ids && packed.offsets == expected.offsets);
    const CacheStats stats = shared.cache_stats();
    EXPECT_LE(stats.misses, stats.words);
    shared.drop_scratches();
    EXPECT_TRUE(shared.detokenizer().decode(ids, false) == decoded);
  };
  for (const Tokenizer* each : {&small, &large}) {
    const std::array callers{std::jthread(call, each, 1), std::jthread(call, each, 2),
                             std::jthread(call, each, 3)};
  }
}

INSTANTIATE_TEST_SUITE_P(Tokenizer, EachModel, testing::ValuesIn(seeds()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace hotops::tokenizer
