#include "core/tokenizer/loader/tokenizer_json.h"

#include <algorithm>
#include <functional>

#include "core/tokenizer/models/byte_level_bpe.h"
#include "core/tokenizer/splitters/gpt2_splitter.h"
#include "core/tokenizer/loader/json_field.h"
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {
namespace {

// Tables are indexed by id, so this bounds what a small file can make us allocate.
constexpr size_t kMostUnusedIds = 1 << 20;
constexpr int kDeepestSequence = 16;

JsonField::Json parse(std::string_view json) {
  try {
    return JsonField::Json::parse(json);
  } catch (const JsonField::Json::exception& error) {
    const std::string message = error.what();  // It starts with a code in brackets.
    throw std::invalid_argument("invalid JSON:" +
                                replace_invalid_utf8(message.substr(message.find(']') + 1)));
  }
}

TokenId read_id(const JsonField& field, size_t token_count) {
  if (field.natural() >= token_count + kMostUnusedIds) {
    field.fail("id " + std::to_string(field.natural()) + " is too large for " +
               std::to_string(token_count) + " tokens");
  }
  return static_cast<TokenId>(field.natural());
}

const std::string& read_character(const JsonField& field) {
  const std::string& text = field.string();
  if (std::count_if(text.begin(), text.end(), std::not_fn(is_continuation)) != 1) {
    field.fail("expected one character, got \"" + text + "\"");
  }
  return text;
}

Vocabulary read_model_vocabulary(const JsonField& vocab) {
  Vocabulary vocabulary;
  if (vocab.json().is_array()) {  // Unigram lists [token, score] in the order of the ids.
    for (size_t id = 0; id < vocab.array().size(); ++id) {
      if (vocab[id].array().size() != 2) vocab[id].fail("expected a token and its score");
      vocabulary.add(vocab[id][0].string(), static_cast<TokenId>(id));
    }
    return vocabulary;
  }
  for (const auto& [token, value] : vocab.object()) {
    const JsonField field(value, "model.vocab[\"" + token + "\"]");
    const TokenId id = read_id(field, vocab.object().size());
    if (const auto other = vocabulary.token_of(id)) {
      field.fail("id " + std::to_string(id) + " is also that of \"" + std::string(*other) + "\"");
    }
    vocabulary.add(token, id);
  }
  return vocabulary;
}

// Calls each(entry, id) for the added tokens as it puts them in the vocabulary. As in Hugging
// Face's library, one that the model lacks takes the next free id, whichever id the file gives it.
template <class Each>
void read_added_tokens(const JsonField& root, Vocabulary& vocabulary, const Each& each) {
  const JsonField list = root["added_tokens"];
  if (list.is_null()) return;
  const size_t model_tokens = root["model"]["vocab"].json().size();
  auto next_id = static_cast<TokenId>(model_tokens);
  for (size_t i = 0; i < list.array().size(); ++i) {
    const JsonField entry = list[i];
    read_id(entry["id"], model_tokens + list.array().size());
    const std::string content = entry["content"].string();
    if (content.empty()) continue;
    const std::optional<TokenId> known = vocabulary.id_of(content);
    const TokenId id = known ? *known : next_id++;
    vocabulary.add(content, id);
    if (entry["special"].flag(false)) vocabulary.mark_special(id);
    each(entry, id);
  }
}

Decoder read_single_decoder(const JsonField& field) {
  const std::string type = field["type"].string();
  if (type == "ByteLevel") return decoders::byte_level();
  if (type == "ByteFallback") return decoders::byte_fallback();
  if (type == "Fuse") return decoders::fuse("");
  if (type == "BPEDecoder") return decoders::word_suffix(field["suffix"].string());
  if (type == "WordPiece") {
    return decoders::word_piece(field["prefix"].string(), field["cleanup"].flag(true));
  }
  if (type == "CTC") {
    return decoders::ctc(field["pad_token"].string(), field["word_delimiter_token"].string(),
                         field["cleanup"].flag(true));
  }
  if (type == "Strip") {
    return decoders::strip(read_character(field["content"]), field["start"].natural(),
                           field["stop"].natural());
  }
  if (type == "Replace") {
    if (!field["pattern"]["Regex"].is_null()) field["pattern"].fail("Regex is not supported");
    return decoders::replace(field["pattern"]["String"].string(), field["content"].string());
  }
  if (type == "Metaspace") {
    const JsonField scheme = field["prepend_scheme"];
    const std::string when = scheme.is_null() ? "always" : scheme.string();
    if (when != "always" && when != "first" && when != "never") scheme.unsupported();
    return decoders::metaspace(read_character(field["replacement"]),
                               when != "never" && field["add_prefix_space"].flag(true));
  }
  field.unsupported();
}

std::vector<Decoder> read_decoders(const JsonField& field, int depth = 0) {
  if (field.is_null() && depth == 0) return {decoders::fuse(" ")};
  if (field["type"].string() != "Sequence") return {read_single_decoder(field)};
  if (depth == kDeepestSequence) field.fail("sequences are nested too deeply");
  std::vector<Decoder> chain;
  const JsonField list = field["decoders"];
  for (size_t i = 0; i < list.array().size(); ++i) {
    for (Decoder& decoder : read_decoders(list[i], depth + 1)) chain.push_back(std::move(decoder));
  }
  return chain;
}

// A merge is "left right" in older files, and ["left", "right"] in newer ones.
std::pair<std::string, std::string> read_merge_pair(const JsonField& field) {
  if (field.json().is_string()) {
    const std::string& line = field.string();
    const size_t space = line.find(' ');
    if (space != std::string::npos && space == line.rfind(' ')) {
      return {line.substr(0, space), line.substr(space + 1)};
    }
  } else if (field.array().size() == 2) {
    return {field[0].string(), field[1].string()};
  }
  field.fail("expected two tokens");
}

std::vector<Merge> read_merges(const JsonField& list, const Vocabulary& vocabulary) {
  std::vector<Merge> merges;
  for (size_t i = 0; i < list.array().size(); ++i) {
    const JsonField field = list[i];
    if (field.json().is_string() && field.string().starts_with("#version")) continue;
    const auto id_of = [&](const std::string& token) {
      const std::optional<TokenId> id = vocabulary.id_of(token);
      if (!id) field.fail("\"" + token + "\" is not in the vocabulary");
      return *id;
    };
    const auto [left, right] = read_merge_pair(field);
    merges.push_back({id_of(left), id_of(right), id_of(left + right)});
  }
  return merges;
}

// Older files leave the type to be told from the fields.
std::string model_type(const JsonField& model) {
  if (!model["type"].is_null()) return model["type"].string();
  if (!model["merges"].is_null()) return "BPE";
  if (model["vocab"].json().is_array()) return "Unigram";
  return model["max_input_chars_per_word"].is_null() ? "WordLevel" : "WordPiece";
}

// unk_token, fuse_unk and byte_fallback need no check: they can't apply when every byte has a
// token.
void refuse_unsupported(const JsonField& root) {
  const JsonField model = root["model"];
  if (const std::string type = model_type(model); type != "BPE") {
    model.fail(type + " is not supported");
  }
  for (const char* part : {"normalizer", "truncation", "padding"}) {
    if (!root[part].is_null()) root[part].unsupported();
  }
  const JsonField pre_tokenizer = root["pre_tokenizer"];
  if (pre_tokenizer.is_null() || pre_tokenizer["type"].string() != "ByteLevel") {
    pre_tokenizer.unsupported();
  }
  if (!pre_tokenizer["use_regex"].flag(true)) pre_tokenizer["use_regex"].unsupported();
  // As a post-processor, ByteLevel changes only character offsets.
  const JsonField post_processor = root["post_processor"];
  if (!post_processor.is_null() && post_processor["type"].string() != "ByteLevel") {
    post_processor.unsupported();
  }
  if (!model["dropout"].is_null() && model["dropout"].json() != 0) model["dropout"].unsupported();
  if (model["ignore_merges"].flag(false)) model["ignore_merges"].unsupported();
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[affix].is_null() && !model[affix].string().empty()) model[affix].unsupported();
  }
}

}  // namespace

Pipeline read_pipeline(std::string_view json) {
  const JsonField::Json document = parse(json);
  const JsonField root(document);
  refuse_unsupported(root);

  Pipeline pipeline;
  Vocabulary vocabulary = read_model_vocabulary(root["model"]["vocab"]);
  pipeline.add_prefix_space = root["pre_tokenizer"]["add_prefix_space"].flag(true);
  pipeline.splitter = std::make_unique<Gpt2Splitter>();
  pipeline.model =
      std::make_unique<ByteLevelBpe>(vocabulary, read_merges(root["model"]["merges"], vocabulary));
  read_added_tokens(root, vocabulary, [&](const JsonField& entry, TokenId id) {
    for (const char* option : {"lstrip", "rstrip", "single_word"}) {
      if (entry[option].flag(false)) entry[option].unsupported();
    }
    pipeline.added_tokens[entry["normalized"].flag(true) ? 1 : 0].add(entry["content"].string(),
                                                                      id);
  });
  pipeline.detokenizer = {std::move(vocabulary), read_decoders(root["decoder"])};
  return pipeline;
}

Detokenizer read_detokenizer(std::string_view json) {
  const JsonField::Json document = parse(json);
  const JsonField root(document);
  Vocabulary vocabulary = read_model_vocabulary(root["model"]["vocab"]);
  read_added_tokens(root, vocabulary, [](const JsonField& /*entry*/, TokenId /*id*/) {});
  return {std::move(vocabulary), read_decoders(root["decoder"])};
}

}  // namespace hotops::tokenizer
