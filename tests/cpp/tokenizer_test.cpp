#include "core/tokenizer/tokenizer.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "core/common/portability.h"
#include "core/tokenizer/byte_level.h"
#include "core/tokenizer/splitters/gpt2_splitter.h"
#include "core/tokenizer/loader/tokenizer_json.h"

namespace hotops::tokenizer {
namespace {

// Each byte is its own id; then come "ab", "abc" and "<end>".
std::string tiny_json() {
  auto json = nlohmann::json::parse(R"({
    "added_tokens": [{"id": 258, "content": "<end>", "special": true}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "decoder": {"type": "ByteLevel"},
    "model": {"vocab": {"ab": 256, "abc": 257}, "merges": ["a b", "ab c"]}})");
  for (int byte = 0; byte < 256; ++byte) json["model"]["vocab"][spell_byte(byte)] = byte;
  return json.dump();
}

std::vector<int64_t> widened(const Buffer<TokenId>& ids) {
  return {ids.data(), ids.data() + ids.size()};
}

std::string random_text(std::mt19937& random, size_t fragments) {
  const std::vector<std::string> choices = {"a", "b", "c",      "'",      "s",  "ll",   " ", "\n",
                                            "1", "é", "\u00A0", "\u3000", "中", "🙂", "!"};
  std::string text;
  for (size_t i = 0; i < fragments; ++i) text += choices[random() % choices.size()];
  return text;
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

TEST(Gpt2Splitter, SimdEqualsItsPortableTwin) {
  std::mt19937 random(0);
  for (int round = 0; round < 20000; ++round) {
    const std::string text = random_text(random, random() % 150);
    const auto split = [&](bool portable) {
      set_portable_only(portable);
      std::vector<uint64_t> starts(text.size() / kBlockBytes + 1);
      Gpt2Splitter().split(text, starts);
      return starts;
    };
    const std::vector<uint64_t> expected = split(true);
    ASSERT_EQ(split(false), expected) << text;
  }
}

TEST(WordCache, StaysWithinItsBudgetOnEndlessDistinctWords) {
  constexpr size_t kBudget = 600'000;
  const Pipeline pipeline = read_pipeline(tiny_json());
  Scratch scratch(kBudget);
  Buffer<TokenId> ids;
  for (size_t i = 0; i < 200'000; ++i) {
    const std::string word = std::to_string(i) + std::string(i % 20, 'x');
    uint64_t starts = uint64_t{1} << word.size();
    ids.clear();
    scratch.cache.encode(word, {&starts, 1}, *pipeline.model, scratch.model_workspace, ids);
    ASSERT_EQ(std::string(ids.data(), ids.data() + ids.size()), word);
    ASSERT_LE(scratch.cache.bytes(), kBudget);
  }
  EXPECT_GT(scratch.cache.bytes(), kBudget / 2);
}

TEST(ScratchPool, LendsAScratchAgainAfterAnException) {
  ScratchPool pool(0);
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
