#include "core/tokenizer/loader/tokenizer_json.h"

#include <map>

#include "core/tokenizer/loader/json_stream.h"
#include "core/tokenizer/loader/model_json.h"
#include "core/tokenizer/loader/post_processor_json.h"
#include "core/tokenizer/pre_tokenizers/replace_steps.h"

namespace hotops::tokenizer {
namespace {

using Json = JsonField::Json;

// Each pre-tokenizer calls the next, so this limits the stack depth.
constexpr size_t kMaxPreTokenizers = 256;

Json parse(std::string_view json, ModelReader& model) {
  return parse_streaming(
      json, [&](const std::string* key, const Json& element) { model.add_token(key, element); },
      [&](const std::string* key, const Json& element) { model.add_merge(key, element); });
}

struct AddedEntry {
  AddedToken token;
  bool is_normalized;
  // Our addition to the format: other spellings of the token, as tiktoken's o200k_harmony has.
  std::vector<std::string> aliases;
};

std::vector<std::string> read_aliases(const JsonField& list) {
  std::vector<std::string> aliases;
  for (size_t i = 0; !list.is_null() && i < list.array().size(); ++i) {
    aliases.push_back(list[i].string());
  }
  return aliases;
}

// As in Hugging Face's tokenizers, a token that the model lacks gets the next free id, whatever id
// the file gives it. A later entry for an id replaces an earlier one.
std::map<TokenId, AddedEntry> read_added_tokens(Json& document, size_t model_tokens,
                                                Pipeline& pipeline) {
  Detokenizer& detokenizer = pipeline.detokenizer;
  std::map<TokenId, AddedEntry> entries;
  std::array<PieceStorage, 2> storage;
  const JsonField list = JsonField(document)["added_tokens"];
  auto next_id = static_cast<TokenId>(model_tokens);
  for (size_t i = 0; !list.is_null() && i < list.array().size(); ++i) {
    const JsonField entry = list[i];
    const size_t token_count = model_tokens + list.array().size();
    if (const JsonField id = entry["id"]; id.natural() >= token_count + kMaxUnusedIds) {
      id.fail("id " + std::to_string(id.natural()) + " is too large for " +
              std::to_string(token_count) + " tokens");
    }
    const std::string content = entry["content"].string();
    if (content.empty()) continue;
    const std::optional<TokenId> known = detokenizer.id_of(content);
    const TokenId id = known ? *known : next_id++;
    document["added_tokens"][i]["id"] = id;
    detokenizer.added_tokens.add(content, id);
    if (entry["special"].flag(false)) detokenizer.special_tokens.add(content, id);

    AddedToken token{.content = content,
                     .id = id,
                     .special = detokenizer.special_tokens.id_of(content).has_value(),
                     .single_word = entry["single_word"].flag(false),
                     .lstrip = entry["lstrip"].flag(false),
                     .rstrip = entry["rstrip"].flag(false)};
    const bool is_normalized = entry["normalized"].flag(true);
    if (is_normalized) token.content = normalize(pipeline.normalizers, {content}, storage).text;
    if (token.content != content) detokenizer.normalized_tokens.add(token.content, id);
    // As in tokenizers, an id keeps the normalized text of an earlier entry that it replaces.
    if (is_normalized) token.content = detokenizer.token_of(id).value_or(content);
    entries[id] = {std::move(token), is_normalized, read_aliases(entry["aliases"])};
  }
  return entries;
}

Format read_format(const JsonField& root) {
  const JsonField version = root["version"];
  if (version.is_null() || version.string() == "1.0") return Format::kVersion1;
  if (version.string() == "2.0") return Format::kVersion2;
  version.unsupported();
}

// Format 2.0's templates hold only ids. This adds their tokens, for the callers that show them.
void name_template_tokens(Json& document, const Detokenizer& detokenizer) {
  const JsonField processor = JsonField(document)["post_processor"];
  for (const char* name : {"single", "pair"}) {
    if (processor.is_null() || !processor[name].json().is_array()) continue;
    for (size_t i = 0; i < processor[name].array().size(); ++i) {
      const JsonField ids = processor[name][i]["ids"];
      if (ids.is_null()) continue;
      Json& tokens = document["post_processor"][name][i]["tokens"] = Json::array();
      for (size_t j = 0; j < ids.array().size(); ++j) {
        tokens.push_back(detokenizer.token_of(static_cast<int64_t>(ids[j].natural())).value_or(""));
      }
    }
  }
}

// Reads the vocabulary, decoders, normalizers and added tokens: all that decoding needs.
void read_tokens(Json& document, ModelReader& model, Pipeline& pipeline) {
  const JsonField root(document);
  const Format format = read_format(root);
  pipeline.detokenizer.format = format;
  pipeline.detokenizer.model_tokens = model.vocabulary(root["model"]);
  pipeline.detokenizer.decoders = read_decoders(root["decoder"]);
  if (root["model"]["byte_level"].flag(false)) {  // `tokenizers` 1.x then ignores the decoder.
    pipeline.detokenizer.decoders = {decoders::byte_level()};
    pipeline.detokenizer.is_byte_level = true;
  }
  pipeline.normalizers = read_normalizers(root["normalizer"], format);

  std::vector<AddedToken> raw;
  std::vector<AddedToken> normalized;
  for (auto& [id, entry] : read_added_tokens(document, model.token_count(), pipeline)) {
    for (const std::string& alias : entry.aliases) raw.emplace_back(entry.token).content = alias;
    (entry.is_normalized ? normalized : raw).push_back(std::move(entry.token));
  }
  pipeline.raw_tokens = AddedTokens(std::move(raw), format);
  pipeline.normalized_tokens = AddedTokens(std::move(normalized), format);
}

// Files converted from SentencePiece replace spaces with ▁ in their last normalizer, and may then
// split on spaces, of which none is left. This drops such splits and turns the replacement into the
// only pre-tokenizer, which CachePlan can then fold into the model.
void move_space_marker_to_pre_tokenizer(const JsonField& root, Pipeline& pipeline) {
  const auto is_on_spaces = [](const JsonField& step, const char* type) {
    return step["type"].json() == type && step["pattern"]["String"].json() == " ";
  };
  const std::vector<JsonField> normalizers = root["normalizer"].components("normalizers");
  if (normalizers.empty() || !is_on_spaces(normalizers.back(), "Replace")) return;
  const std::string marker = normalizers.back()["content"].string();
  if (marker.empty() || utf8_length(marker[0]) != marker.size() || marker == " ") return;
  if (!pipeline.normalized_tokens.empty()) return;  // They must see the replaced spaces.
  if (!root["piece_normalizer"].is_null() || root["model"]["byte_level"].flag(false)) return;
  for (const JsonField& step : root["pre_tokenizer"].components("pretokenizers")) {
    if (!is_on_spaces(step, "Split") || step["invert"].flag(false)) return;
  }
  pipeline.normalizers.pop_back();
  pipeline.pre_tokenizers = {pre_tokenizers::mark_spaces(marker)};
}

}  // namespace

Pipeline read_pipeline(std::string_view json) {
  ModelReader model;
  Json document = parse(json, model);
  const JsonField root(document);
  Pipeline pipeline;
  read_tokens(document, model, pipeline);
  pipeline.pre_tokenizers = read_pre_tokenizers(root, read_format(root));
  if (pipeline.pre_tokenizers.size() > kMaxPreTokenizers) {
    root["pre_tokenizer"].fail("the limit is " + std::to_string(kMaxPreTokenizers) + " steps");
  }
  move_space_marker_to_pre_tokenizer(root, pipeline);
  pipeline.post_processor = read_post_processor(root);
  name_template_tokens(document, pipeline.detokenizer);
  pipeline.model = model.model(root["model"], pipeline.detokenizer.model_tokens);
  pipeline.settings = document.dump();
  return pipeline;
}

Detokenizer read_detokenizer(std::string_view json) {
  ModelReader model;
  Json document = parse(json, model);
  Pipeline pipeline;
  read_tokens(document, model, pipeline);
  return std::move(pipeline.detokenizer);
}

PostProcessor parse_post_processor(std::string_view json) {
  ModelReader model;
  return read_post_processor(JsonField(parse(json, model)));
}

Template parse_template(std::string_view json, bool is_pair, bool with_special) {
  ModelReader model;
  return read_template(JsonField(parse(json, model)), is_pair, with_special);
}

}  // namespace hotops::tokenizer
