#include "core/tokenizer/trainer/bpe_trainer.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <unordered_set>

#include "core/tokenizer/text/byte_level.h"
#include "core/tokenizer/trainer/learn_merges.h"
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {
namespace {

using OrderedJson = nlohmann::ordered_json;
using Tokens = std::vector<std::string>;

// The 256 byte tokens, sorted as strings, which gives GPT-2's order of ids.
Tokens alphabet() {
  Tokens tokens;
  tokens.reserve(256);
  for (int byte = 0; byte < 256; ++byte) tokens.push_back(byte_level_char(byte));
  std::ranges::sort(tokens);
  return tokens;
}

// Concatenates two lists and keeps the first occurrence of each token, since a token has one id.
Tokens deduplicated(Tokens first, const Tokens& second = {}) {
  first.insert(first.end(), second.begin(), second.end());
  std::unordered_set<std::string_view> seen;
  Tokens distinct;
  for (const std::string& token : first) {
    if (seen.insert(token).second) distinct.push_back(token);
  }
  return distinct;
}

BpeTrainerOptions checked(BpeTrainerOptions options) {
  for (size_t i = 0; i < options.special_tokens.size(); ++i) {
    const std::string& token = options.special_tokens[i];
    if (token.empty() || valid_utf8_prefix(token) < token.size()) {
      throw std::invalid_argument("special_tokens[" + std::to_string(i) +
                                  "]: expected at least one character, in valid Unicode");
    }
  }
  options.special_tokens = deduplicated(std::move(options.special_tokens));
  return options;
}

int64_t max_merge_count(const BpeTrainerOptions& options) {
  const int64_t taken = std::ssize(deduplicated(options.special_tokens, alphabet()));
  if (options.vocab_size < taken) {
    throw std::invalid_argument("vocab_size: expected at least " + std::to_string(taken) +
                                ", for the 256 bytes and the special tokens, got " +
                                std::to_string(options.vocab_size));
  }
  return options.vocab_size - taken;
}

SharedSplitter splitter_for(const std::string& pattern) {
  if (pattern.empty()) return splitters::gpt2();
  SharedSplitter splitter = splitters::for_patterns({&pattern, 1}).first;
  if (!splitter) throw std::invalid_argument("pattern: training has no splitter for this regex");
  return splitter;
}

std::string tokenizer_json(const BpeTrainerOptions& options,
                           const std::vector<SymbolPair>& merges) {
  const Tokens& special_tokens = options.special_tokens;
  OrderedJson file = OrderedJson::parse(R"({
    "version": "1.0", "truncation": null, "padding": null, "added_tokens": [], "normalizer": null,
    "pre_tokenizer":
        {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true},
    "post_processor": null,
    "decoder":
        {"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true, "use_regex": true},
    "model": {"type": "BPE", "dropout": null, "unk_token": null, "continuing_subword_prefix": null,
              "end_of_word_suffix": null, "fuse_unk": false, "byte_fallback": false,
              "ignore_merges": false, "vocab": {}, "merges": []}})");
  if (!options.pattern.empty()) {
    OrderedJson byte_level = file["pre_tokenizer"];
    byte_level["use_regex"] = false;
    const OrderedJson split{{"type", "Split"},
                            {"pattern", {{"Regex", options.pattern}}},
                            {"behavior", "Isolated"},
                            {"invert", false}};
    file["pre_tokenizer"] = {{"type", "Sequence"},
                             {"pretokenizers", OrderedJson::array({split, byte_level})}};
  }
  OrderedJson& added_tokens = file["added_tokens"];
  for (const std::string& token : special_tokens) {
    added_tokens.push_back({{"id", added_tokens.size()},
                            {"content", token},
                            {"single_word", false},
                            {"lstrip", false},
                            {"rstrip", false},
                            {"normalized", false},
                            {"special", true}});
  }

  Tokens spellings = alphabet();
  OrderedJson& merge_list = file["model"]["merges"];
  for (const auto [left, right] : merges) {
    merge_list.push_back(OrderedJson::array({spellings[left], spellings[right]}));
    spellings.push_back(spellings[left] + spellings[right]);
  }
  // Appended directly, because an ordered object searches all its keys at each insertion.
  auto& vocab = file["model"]["vocab"].get_ref<OrderedJson::object_t&>();
  for (const std::string& token : deduplicated(special_tokens, spellings)) {
    vocab.emplace_back(token, vocab.size());
  }
  return file.dump();
}

}  // namespace

BpeTrainer::BpeTrainer(BpeTrainerOptions options)
    : options_(checked(std::move(options))),
      max_merges_(max_merge_count(options_)),
      counter_(splitter_for(options_.pattern), options_.special_tokens, options_.threads) {}

std::string BpeTrainer::finish(TrainingProgress progress) {
  SymbolOfByte symbol_of_byte{};
  const Tokens tokens = alphabet();
  for (int byte = 0; byte < 256; ++byte) {
    symbol_of_byte[byte] = std::ranges::lower_bound(tokens, byte_level_char(byte)) - tokens.begin();
  }
  return tokenizer_json(options_, learn_merges(counter_.take(progress), symbol_of_byte, max_merges_,
                                               options_.min_frequency, progress));
}

}  // namespace hotops::tokenizer
