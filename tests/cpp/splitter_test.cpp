#include <gtest/gtest.h>

#include <set>

#include "core/common/portability.h"
#include "core/tokenizer/cache/word_encoder.h"
#include "core/tokenizer/loader/json_field.h"
#include "core/tokenizer/regex/pattern.h"
#include "core/tokenizer/splitters/patterns.h"
#include "tokenizer_samples.h"

namespace hotops::tokenizer {
namespace {

using Edges = std::vector<size_t>;

// The start positions of all words but the first.
Edges edges_of(const Splitter& splitter, std::string_view text, bool portable) {
  // An allocation of the exact size, so that a sanitizer sees any read past the end.
  const std::vector<char> copy(text.begin(), text.end());
  std::vector<uint64_t> starts(text.size() / kBlockBytes + 1);
  set_portable_only(portable);
  splitter.split({copy.data(), copy.size()}, starts);
  set_portable_only(false);
  Edges edges;
  for (size_t i = 1; i < starts.size() * kBlockBytes; ++i) {
    if ((starts[i / kBlockBytes] >> i % kBlockBytes & 1) != 0) edges.push_back(i);
  }
  return edges;
}

Edges edges_of(const std::vector<std::shared_ptr<const Pattern>>& regexes, std::string_view text) {
  std::set<size_t> edges{0, text.size()};
  for (const auto& regex : regexes) {
    const Edges before(edges.begin(), edges.end());
    for (size_t i = 1; i < before.size(); ++i) {
      regex->for_each_match(text.substr(before[i - 1], before[i] - before[i - 1]), [&](Span match) {
        edges.insert({before[i - 1] + match.begin, before[i - 1] + match.end});
      });
    }
  }
  return {++edges.begin(), --edges.end()};
}

TEST(Splitter, KnownPatternsEqualTheirRegexes) {
  for (const KnownPatterns& known : known_patterns()) {
    std::vector<std::shared_ptr<const Pattern>> regexes;
    regexes.reserve(known.patterns.size());
    for (const std::string& pattern : known.patterns) {
      regexes.push_back(read_pattern(JsonField(JsonField::Json{{"Regex", pattern}})));
    }
    const SharedSplitter splitter = known.splitter();
    std::mt19937 random(0);
    for (int round = 0; round < 10000; ++round) {
      const std::string text = random_text(random, 1 + random() % 120);
      const Edges expected = edges_of(regexes, text);
      ASSERT_EQ(edges_of(*splitter, text, true), expected) << known.patterns[0] << '\n' << text;
      ASSERT_EQ(edges_of(*splitter, text, false), expected) << known.patterns[0] << '\n' << text;

      const size_t boundary = splitter->next_boundary(text, random() % text.size());
      if (boundary == text.size()) continue;
      Edges halves = edges_of(*splitter, text.substr(0, boundary), false);
      halves.push_back(boundary);
      for (const size_t edge : edges_of(*splitter, text.substr(boundary), false)) {
        halves.push_back(boundary + edge);
      }
      ASSERT_EQ(halves, expected) << known.patterns[0] << '\n' << text;
    }
  }
}

TEST(Splitter, DelimitersMatchTheScalarCode) {
  std::mt19937 random(0);
  for (const SharedSplitter& splitter :
       {splitters::before_spaces(false), splitters::before_spaces(true),
        splitters::before_marker("▁"), splitters::before_marker("▁", U"▁>é"),
        splitters::before_marker("\n", U"\n"), splitters::before_marker("🙂", U"🙂")}) {
    for (int round = 0; round < 3000; ++round) {
      const std::string text = random_text(random, 1 + random() % 120);
      ASSERT_EQ(edges_of(*splitter, text, false), edges_of(*splitter, text, true)) << text;
    }
  }
}

TEST(Splitter, SafeSplittersAcceptAddedTokenPlaceholders) {
  const splitters::JoinedBytes none_joined(splitters::kBytePairs);
  for (const SharedSplitter& splitter :
       {splitters::before_spaces(true), splitters::before_marker(" ", U" >é"),
        splitters::between_unjoined(none_joined, true)}) {
    for (size_t length = 0; length < 2 * kBlockBytes; ++length) {
      const std::string text = std::string(length, 'a') + WordEncoder::kTokenPlaceholder + ' ';
      ASSERT_EQ(edges_of(*splitter, text, true), edges_of(*splitter, text, false)) << length;
    }
  }
}

}  // namespace
}  // namespace hotops::tokenizer
