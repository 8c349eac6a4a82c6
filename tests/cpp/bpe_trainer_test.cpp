#include "core/tokenizer/trainer/bpe_trainer.h"

#include <gtest/gtest.h>

#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>
#include <stdexcept>

#include "core/tokenizer/trainer/learn_merges.h"

namespace hotops::tokenizer {
namespace {

constexpr auto kQuiet = [](int64_t) {};

std::string random_text(std::mt19937& random, std::string_view letters, size_t length) {
  std::string text(length, ' ');
  for (char& letter : text) letter = letters[random() % letters.size()];
  return text;
}

// Counts all pairs afresh for each merge.
std::vector<SymbolPair> merges_by_definition(const std::vector<std::string>& texts,
                                             int64_t min_frequency) {
  std::vector<std::vector<Symbol>> words;
  words.reserve(texts.size());
  for (const std::string& text : texts) words.emplace_back(text.begin(), text.end());
  for (std::vector<SymbolPair> merges;;) {
    std::map<SymbolPair, int64_t> counts;
    for (const auto& word : words) {
      for (size_t i = 1; i < word.size(); ++i) ++counts[{word[i - 1], word[i]}];
    }
    const auto best =
        std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; });
    if (best == counts.end() || best->second < min_frequency) return merges;
    for (auto& word : words) {
      for (int64_t i = 1; i < std::ssize(word); ++i) {
        if (SymbolPair{word[i - 1], word[i]} != best->first) continue;
        word[i - 1] = 256 + merges.size();
        word.erase(word.begin() + i);
      }
    }
    merges.push_back(best->first);
  }
}

TEST(BpeTrainer, MatchesANaiveTrainer) {
  std::mt19937 random(0);
  SymbolOfByte symbols{};
  std::iota(symbols.begin(), symbols.end(), 0);
  for (int round = 0; round < 100; ++round) {
    std::vector<std::string> texts(1 + round % 20);
    WordCounts words;
    for (std::string& text : texts) {
      text = random_text(random, round % 2 ? "aaab" : "abc", 1 + random() % 20);
      words.add(text, 1);
    }
    EXPECT_EQ(learn_merges(words, symbols, 1000, round % 3, kQuiet),
              merges_by_definition(texts, round % 3));
  }
}

TEST(BpeTrainer, WritesSpecialTokensBytesAndMergesInOrder) {
  BpeTrainer trainer({.vocab_size = 259, .special_tokens = {"<end>"}});
  const std::vector<Text> texts{std::string_view("ab<end><end><end> ab abc")};
  trainer.add(texts, kQuiet);
  const auto model = nlohmann::json::parse(trainer.finish(kQuiet))["model"];
  EXPECT_EQ(model["merges"].dump(), R"([["a","b"],["Ġ","ab"]])");
  EXPECT_EQ(model["vocab"]["<end>"], 0);
  EXPECT_EQ(model["vocab"]["!"], 1);
  EXPECT_EQ(model["vocab"]["Ġab"], 258);
}

TEST(BpeTrainer, GivesTheSameFileOnAnyThreads) {
  std::mt19937 random(0);
  const std::string text = random_text(random, "abcd's 1\n", 300'000);
  const std::vector<Text> texts{std::string_view(text), std::string_view(text).substr(7, 99)};
  const auto train = [&](int threads) {
    BpeTrainer trainer({.vocab_size = 600, .special_tokens = {}, .threads = threads});
    trainer.add(texts, kQuiet);
    trainer.add(texts, kQuiet);
    return trainer.finish(kQuiet);
  };
  EXPECT_EQ(train(1), train(5));
}

TEST(BpeTrainer, CanBeStoppedWithinOneText) {
  std::mt19937 random(0);
  const std::string text = random_text(random, "ab ", 5'000'000);
  const std::vector<Text> texts{std::string_view(text)};
  BpeTrainer trainer({.vocab_size = 300, .special_tokens = {}});
  int reports = 0;
  const auto stop_once_under_way = [&](int64_t) {
    if (++reports == 2) throw std::runtime_error("stop");
  };
  EXPECT_THROW(trainer.add(texts, stop_once_under_way), std::runtime_error);
}

}  // namespace
}  // namespace hotops::tokenizer
