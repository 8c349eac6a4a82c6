// Runs the GPU tokenizer's steps on the CPU, and compares their ids with the CPU engine's.
#include <gtest/gtest.h>

#include <numeric>

#include "core/tokenizer/gpu/step.h"
#include "core/tokenizer/splitters/patterns.h"
#include "core/tokenizer/text/packed_text.h"
#include "core/tokenizer/tokenizer.h"
#include "tokenizer_samples.h"

namespace hotops::tokenizer {
namespace {

using Json = nlohmann::json;
using Texts = std::vector<std::string>;

// Runs a step's items in random order, on memory of the exact size that starts as garbage.
class HostDevice final : public gpu::Device {
 public:
  int index() const override { return 0; }

  std::shared_ptr<void> allocate_bytes(size_t count) override {
    if (allocations_left-- == 0) throw std::bad_alloc();
    return {std::memset(operator new(count), 0xA5, count),
            [](void* each) { operator delete(each); }};
  }

  void zero_bytes(void* memory, size_t count) override { std::memset(memory, 0, count); }
  void copy_bytes(void* to, const void* from, size_t count) override {
    std::memcpy(to, from, count);
  }
  void exclusive_sum(uint32_t* values, int64_t count) override { sum(values, count); }
  void exclusive_sum(int64_t* values, int64_t count) override { sum(values, count); }
  void wait() override {}

  void run(const gpu::Step& step, int64_t items) override {
    std::vector<int64_t> order(items);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    for (const int64_t item : order)
      std::visit([&](const auto& work) { call(work, item); }, step.work);
  }

  int64_t allocations_left = -1;

 private:
  struct OneLane {
    uint32_t index = 0;
    uint32_t count = 1;

    void sync() const {}
    uint32_t min(uint32_t value) const { return value; }
  };

  template <class Value>
  static void sum(Value* values, int64_t count) {
    Value total = 0;
    for (Value& value : std::span(values, count)) total += std::exchange(value, total);
  }

  static void call(const auto& work, int64_t item) { work(item); }
  static void call(const gpu::MergeWords& work, int64_t item) {
    work(item, OneLane(), std::vector<uint32_t>(work.workspace_cells(), 0xA5).data());
  }

  std::minstd_rand random_;
};

// The offsets and then the ids, or else an error's message.
using Outcome = std::variant<std::vector<int64_t>, std::string>;

Outcome outcome_of(FunctionRef<PackedIds()> encode) {
  try {
    PackedIds packed = encode();
    packed.offsets.insert(packed.offsets.end(), packed.ids.items().begin(),
                          packed.ids.items().end());
    return packed.offsets;
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
}

Outcome with_steps(const Tokenizer& tokenizer, const Texts& texts,
                   const EncodeOptions& options = {}, int64_t slab_bytes = 1 << 20,
                   HostDevice device = {}) {
  std::string joined = "\xFF\xC3";  // Before the first offset, so it must be ignored.
  std::vector<int64_t> offsets{std::ssize(joined)};
  for (const std::string& text : texts) offsets.push_back(std::ssize(joined += text));
  const std::vector<char> bytes(joined.begin(), joined.end());
  return outcome_of([&] {
    PackedIds packed{{}, std::vector<int64_t>(offsets.size(), -1)};
    const auto allocate = [&](int64_t count) {
      packed.ids.commit(packed.ids.make_room(count) + count);
      return packed.ids.data();
    };
    tokenizer.encode_on_gpu(device, {bytes, offsets, 1, slab_bytes},
                            {packed.offsets.data(), allocate}, options);
    return packed;
  });
}

Outcome on_cpu(const Tokenizer& tokenizer, const Texts& texts, const EncodeOptions& options = {}) {
  return outcome_of([&] {
    return tokenizer.encode_packed(std::vector<Text>(texts.begin(), texts.end()), 1, options);
  });
}

// Its merges join the bytes of random texts without regard to words, so a wrong split changes ids.
Json random_bpe(const std::vector<std::string>& patterns) {
  std::mt19937 random(0);
  Json json = Json::parse(tiny_json());
  Json& model = json["model"];
  for (int merge = 0; merge < 3000; ++merge) {
    const std::string text = random_text(random, 8);
    std::vector<std::string> tokens;
    for (const char byte : text) tokens.push_back(byte_level_char(byte));
    while (tokens.size() > 1) {
      const size_t at = random() % (tokens.size() - 1);
      const std::string joined = tokens[at] + tokens[at + 1];
      if (!model["vocab"].contains(joined)) {
        const size_t id = model["vocab"].size();
        model["vocab"][joined] = id;
        model["merges"].push_back(tokens[at] + " " + tokens[at + 1]);
        break;
      }
      tokens[at] = joined;
      tokens.erase(tokens.begin() + static_cast<ptrdiff_t>(at) + 1);
    }
  }
  Json steps = Json::array();
  for (const std::string& pattern : patterns) {
    steps.push_back({{"type", "Split"}, {"pattern", {{"Regex", pattern}}}});
  }
  steps.push_back({{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", false}});
  json["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", steps}};
  return json;
}

Json gpt2_bpe() {
  static const Json json = random_bpe(known_patterns()[0].patterns);
  return json;
}

Texts random_texts(std::mt19937& random) {
  Texts texts(random() % 8);
  for (std::string& text : texts) text = random_text(random, random() % (1 << random() % 8));
  return texts;
}

void compare_on_random_batches(const Tokenizer& tokenizer, std::mt19937& random, int batches) {
  for (int batch = 0; batch < batches; ++batch) {
    const Texts texts = random_texts(random);
    const EncodeOptions options{random() % 2 == 0, random() % 2 == 0, random() % 4 != 0};
    ASSERT_EQ(with_steps(tokenizer, texts, options, 32 << random() % 6),
              on_cpu(tokenizer, texts, options))
        << tokenizer.settings() << testing::PrintToString(texts);
  }
}

TEST(GpuTokenizer, EveryPatternWithAnyCache) {
  std::mt19937 random(0);
  for (const KnownPatterns& known : known_patterns()) {
    Json json = random_bpe(known.patterns);
    for (const size_t cache_bytes : {0, 500, 1 << 20}) {
      json["model"]["ignore_merges"] = random() % 2 == 0;
      const Tokenizer tokenizer(json.dump(), cache_bytes);
      compare_on_random_batches(tokenizer, random, 500);
      EXPECT_EQ(tokenizer.gpu_stats(0).cpu_texts, 0);
    }
  }
}

TEST(GpuTokenizer, AddedTokensWithEveryOption) {
  std::mt19937 random(0);
  const Texts contents = {"a",    "aa",  "ab",         "abc", "bc", " ",    "  ",
                          "    ", "\n ", "s ",         " s",  "中", "中中", "<end>",
                          "<end", ">",   "<end><end>", "1",   "'",  "é",    "\u3000"};
  Json json = Json::parse(tiny_json());
  gpu::Stats total;
  for (int round = 0; round < 60; ++round) {
    json["version"] = round % 2 == 0 ? "1.0" : "2.0";
    json["added_tokens"].clear();
    for (size_t count = 1 + random() % 10; count > 0; --count) {
      Json token = {{"id", 0}, {"content", contents[random() % contents.size()]}};
      for (const char* flag : {"special", "normalized", "lstrip", "rstrip", "single_word"}) {
        token[flag] = random() % (round % 3 == 0 ? 12 : 3) == 0;
      }
      json["added_tokens"].push_back(token);
    }
    const Tokenizer tokenizer(json.dump(), 1 << 16);
    compare_on_random_batches(tokenizer, random, 100);
    total.texts += tokenizer.gpu_stats(0).texts;
    total.cpu_texts += tokenizer.gpu_stats(0).cpu_texts;
  }
  EXPECT_LT(total.cpu_texts, total.texts / 20);
}

TEST(GpuTokenizer, StrippingStopsAtThePreviousToken) {
  Json json = Json::parse(tiny_json());
  json["added_tokens"] = Json::parse(R"([{"id": 0, "content": "s "}, {"id": 0, "content": "s"},
                                         {"id": 0, "content": "<end>", "lstrip": true}])");
  const Tokenizer tokenizer(json.dump(), 1 << 16);
  const Texts texts = {"s <end>", "s  <end>", "a <end>"};
  EXPECT_EQ(with_steps(tokenizer, texts), on_cpu(tokenizer, texts));
  EXPECT_EQ(tokenizer.gpu_stats(0).cpu_texts, 2);
}

TEST(GpuTokenizer, TemplatesTruncationAndPadding) {
  std::mt19937 random(0);
  Json json = Json::parse(tiny_json());
  const Json text = {{"Sequence", {{"id", "A"}, {"type_id", 0}}}};
  const Json special = {{"SpecialToken", {{"id", "x"}, {"type_id", 0}}}};
  const auto side = [&] { return random() % 2 == 0 ? "Left" : "Right"; };
  for (int round = 0; round < 40; ++round) {
    Json single = Json::array();
    for (size_t count = 1 + random() % 4; count > 0; --count) {
      single.push_back(random() % 2 == 0 ? text : special);
    }
    json["post_processor"] = {
        {"type", "TemplateProcessing"},
        {"single", single},
        {"pair", single},
        {"special_tokens", {{"x", {{"id", "x"}, {"ids", {7, 8}}, {"tokens", {"x", "y"}}}}}}};
    json["truncation"] = {{"max_length", random() % (1 << random() % 8)},
                          {"stride", 0},
                          {"strategy", round % 5 == 0 ? "OnlySecond" : "LongestFirst"},
                          {"direction", side()}};
    json["padding"] = {{"strategy", round % 3 == 0 ? Json{{"Fixed", 20}} : Json("BatchLongest")},
                       {"direction", side()},
                       {"pad_to_multiple_of", random() % 9},
                       {"pad_id", 3},
                       {"pad_type_id", 0},
                       {"pad_token", "x"}};
    json[round % 2 == 0 ? "truncation" : "padding"] =
        round % 4 < 2 ? Json() : json[round % 2 == 0 ? "truncation" : "padding"];
    compare_on_random_batches(Tokenizer(json.dump(), 1 << 16), random, 30);
  }
}

TEST(GpuTokenizer, OnlyTextThatNfcMayChangeGoesToTheCpu) {
  const std::u32string characters =
      U"aeA <é\u0301\u0323\u0316\u0338\u0344\u212B\u1E69\u0915\u0928\u093C\u094D\u0958\u0995\u09BE"
      U"\u09C7\u09CB\u0DD9\u0DCF\u0DCA\u0DDC\u1100\u1161\u11A8\uAC00\uAC01\u1DF6\U000113C2"
      U"\U000113C5";
  std::mt19937 random(0);
  Json json = gpt2_bpe();
  json["normalizer"] = {{"type", "NFC"}};
  for (const char* version : {"1.0", "2.0"}) {
    json["version"] = version;
    const Tokenizer tokenizer(json.dump(), 1 << 16);
    const Texts normalized = {"é ṩ", "\u0995\u09BE \u0915\u093C\u094D", "\u0301a", "한국"};
    EXPECT_EQ(with_steps(tokenizer, normalized), on_cpu(tokenizer, normalized));
    EXPECT_EQ(tokenizer.gpu_stats(0).cpu_texts, 0);
    Texts texts(30000);
    for (std::string& text : texts) {
      for (size_t count = random() % 5; count > 0; --count) {
        text += to_utf8({&characters[random() % characters.size()], 1});
      }
    }
    EXPECT_TRUE(with_steps(tokenizer, texts) == on_cpu(tokenizer, texts));
    EXPECT_LT(tokenizer.gpu_stats(0).cpu_texts, texts.size() / 2);
  }
}

TEST(GpuTokenizer, RunsOfOneCharacterAroundTheLimits) {
  for (const KnownPatterns& known : known_patterns()) {
    Json json = random_bpe(known.patterns);
    json["added_tokens"].push_back(
        {{"id", 0}, {"content", "!!"}, {"lstrip", true}, {"rstrip", true}});
    const Tokenizer tokenizer(json.dump(), 1 << 16);
    for (const char byte : {'a', '1', ' ', '\n', '.', '!'}) {
      for (const size_t length : {16, 17, 48, 49, 160, 161, 1023, 1024, 1025, 4095, 4096, 4200}) {
        const Texts texts = {"x", std::string(length, byte), "a b",
                             "!!" + std::string(length, byte) + "!!"};
        ASSERT_TRUE(with_steps(tokenizer, texts, {}, 512) == on_cpu(tokenizer, texts))
            << byte << length;
      }
    }
  }
  const Tokenizer tokenizer(gpt2_bpe().dump(), 1 << 16);
  with_steps(tokenizer, {std::string(1024, 'a'), std::string(1025, 'a'), "a"});
  EXPECT_EQ(tokenizer.gpu_stats(0).cpu_texts, 1);
}

TEST(GpuTokenizer, InvalidUtf8GivesTheCpusError) {
  std::mt19937 random(0);
  const Tokenizer tokenizer(tiny_json(), 1 << 16);
  const std::string bytes = "\x80\x80\x9F\xBF\xC0\xC3\xE0\xED\xF0\xF4\xF5z";
  for (int round = 0; round < 5000; ++round) {
    std::string all = random_text(random, 40);
    for (size_t count = random() % 3; count > 0; --count) {
      all.insert(random() % all.size(), 1 + random() % 4, bytes[random() % bytes.size()]);
    }
    Texts texts;
    for (size_t at = 0; at < all.size(); at += texts.back().size()) {
      texts.push_back(all.substr(at, random() % 70));
    }
    ASSERT_EQ(with_steps(tokenizer, texts), on_cpu(tokenizer, texts))
        << testing::PrintToString(texts);
  }
}

TEST(GpuTokenizer, EachDistinctWordIsMergedOnce) {
  const Tokenizer tokenizer(tiny_json(), 1 << 16);
  with_steps(tokenizer, {" one two one two", " one", "abc"});
  with_steps(tokenizer, {" two three"});
  const gpu::Stats stats = tokenizer.gpu_stats(0);
  EXPECT_EQ(stats.cache.words, 8);
  EXPECT_EQ(stats.cache.misses, 3);
  EXPECT_EQ(stats.cache.entries, 3);
  EXPECT_EQ(stats.texts, 4);
}

TEST(GpuTokenizer, RunningOutOfMemoryLeavesNoBrokenCache) {
  std::mt19937 random(0);
  const Tokenizer tokenizer(tiny_json(), 1 << 16);
  for (int allowed = 0; allowed < 40; ++allowed) {
    Texts texts = {random_text(random, 100), random_text(random, 100)};
    HostDevice device;
    device.allocations_left = allowed;
    EXPECT_THROW(with_steps(tokenizer, texts, {}, 32, device), std::bad_alloc);
    std::swap(texts[0], texts[1]);
    ASSERT_EQ(with_steps(tokenizer, texts), on_cpu(tokenizer, texts));
  }
}

TEST(TextPacker, WritesEveryWidthAcrossParts) {
  const std::vector<uint8_t> latin(70000, 0xE9);
  const std::vector<uint16_t> wide(800000, 0x4E2D);
  const std::vector<uint32_t> wider = {'a', 0x7F, 0x80, 0x7FF, 0x800, 0xFFFF, 0x10000};
  const std::vector<Text> texts = {std::span(latin), "", std::span(wide), "é",
                                   std::span(wider), ""};
  const TextPacker packer(texts, 3);
  std::string packed(packer.offsets().back(), '\0');
  EXPECT_EQ(packer.parts(), 2);
  for (int64_t part = 0; part < packer.parts(); ++part)
    packer.write(part, &packed[packer.start_of(part)]);
  const std::vector<Text> slices = slice_texts(packed, packer.offsets());
  Buffer<char> storage;
  for (size_t i = 0; i < texts.size(); ++i) {
    EXPECT_TRUE(std::get<std::string_view>(slices[i]) == checked_utf8(texts[i], storage)) << i;
  }
}

}  // namespace
}  // namespace hotops::tokenizer
