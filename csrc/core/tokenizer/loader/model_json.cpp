#include "core/tokenizer/loader/model_json.h"

namespace hotops::tokenizer {
namespace {

using Json = JsonField::Json;

// Builds the JSON path only on error, because there can be a million elements.
[[noreturn]] void refuse(const char* member, const std::string& index, const std::string& problem) {
  throw std::invalid_argument(std::string("model.") + member + "[" + index + "]: " + problem);
}

std::string in_quotes(std::string_view token) { return '"' + std::string(token) + '"'; }

bool starts_a_pair(const Json& element) {
  return element.is_array() && element.size() == 2 && element[0].is_string();
}

const std::string& text_of(const Json& element) { return element.get_ref<const std::string&>(); }

std::string text_or(const JsonField& field, const std::string& if_absent) {
  return field.is_null() ? if_absent : field.string();
}

// Older files have no "type", so infer it from the other fields.
std::string model_type(const JsonField& model) {
  if (!model["type"].is_null()) return model["type"].string();
  if (!model["merges"].is_null()) return "BPE";
  if (model["vocab"].json().is_array()) return "Unigram";
  return model["max_input_chars_per_word"].is_null() ? "WordLevel" : "WordPiece";
}

models::BpeOptions read_bpe_options(const JsonField& model) {
  if (!model["dropout"].is_null() && model["dropout"].json() != 0) model["dropout"].unsupported();
  const JsonField unknown = model["unk_token"];
  return {.unknown = unknown.is_null() ? std::nullopt : std::optional(unknown.string()),
          .prefix = text_or(model["continuing_subword_prefix"], ""),
          .suffix = text_or(model["end_of_word_suffix"], ""),
          .fuse_unknown = model["fuse_unk"].flag(false),
          .byte_fallback = model["byte_fallback"].flag(false) && !model["byte_level"].flag(false),
          .ignore_merges = model["ignore_merges"].flag(false)};
}

}  // namespace

// Unigram lists [token, score] in the order of the ids. The other models map tokens to ids.
void ModelReader::add_token(const std::string* key, const Json& element) {
  if (key != nullptr) {
    tokens_.push_back(*key);
    ids_.push_back(element.is_number_unsigned()
                       ? element.get<uint64_t>()
                       : JsonField(element, "model.vocab[" + in_quotes(*key) + "]").natural());
  } else if (starts_a_pair(element) && element[1].is_number()) {
    ids_.push_back(tokens_.size());
    tokens_.push_back(text_of(element[0]));
    scores_.push_back(element[1].get<double>());
  } else {
    refuse("vocab", std::to_string(tokens_.size()), "expected a token and its score");
  }
}

// A merge is "left right" in older files, and ["left", "right"] in newer ones.
void ModelReader::add_merge(const std::string* /*key*/, const Json& element) {
  const size_t index = merge_elements_++;
  if (starts_a_pair(element) && element[1].is_string()) {
    merge_halves_.push_back(text_of(element[0]));
    merge_halves_.push_back(text_of(element[1]));
    return;
  }
  const std::string_view line = element.is_string() ? text_of(element) : std::string_view();
  if (line.starts_with("#version")) return;
  const size_t space = line.find(' ');
  if (space == std::string::npos || space != line.rfind(' ')) {
    refuse("merges", std::to_string(index), "expected two tokens");
  }
  merge_halves_.push_back(line.substr(0, space));
  merge_halves_.push_back(line.substr(space + 1));
}

SharedVocabulary ModelReader::vocabulary(const JsonField& model) const {
  const bool is_list = model["vocab"].json().is_array();
  if (!is_list) model["vocab"].object();
  auto vocabulary = std::make_shared<Vocabulary>();
  for (size_t i = 0; i < tokens_.size(); ++i) {
    const auto refuse_id = [&](const std::string& problem) {
      refuse("vocab", in_quotes(tokens_[i]), "id " + std::to_string(ids_[i]) + problem);
    };
    if (ids_[i] >= tokens_.size() + kMaxUnusedIds) {
      refuse_id(" is too large for " + std::to_string(tokens_.size()) + " tokens");
    }
    const auto id = static_cast<TokenId>(ids_[i]);
    if (!is_list && vocabulary->id_of(tokens_[i])) {
      refuse("vocab", in_quotes(tokens_[i]), "the token appears twice");
    }
    if (const auto other = vocabulary->token_of(id)) {
      refuse_id(" is also that of " + in_quotes(*other));
    }
    vocabulary->add(tokens_[i], id);
  }
  return vocabulary;
}

std::vector<Merge> ModelReader::merges(const Vocabulary& vocabulary, size_t prefix_length) const {
  std::vector<Merge> merges(merge_halves_.size() / 2);
  std::string joined;
  for (size_t i = 0; i < merges.size(); ++i) {
    const auto id_of = [&](std::string_view token) {
      const std::optional<TokenId> id = vocabulary.id_of(token);
      if (id) return *id;
      refuse("merges", std::to_string(i + merge_elements_ - merges.size()),
             replace_invalid_utf8(in_quotes(token)) + " is not in the vocabulary");
    };
    const std::string_view left = merge_halves_[2 * i];
    const std::string_view right = merge_halves_[2 * i + 1];
    const std::string_view merged =
        prefix_length == 0
            ? merge_halves_.joined(2 * i, 2)
            : joined.assign(left).append(right.substr(std::min(prefix_length, right.size())));
    merges[i] = {id_of(left), id_of(right), id_of(merged)};
  }
  return merges;
}

std::unique_ptr<const Model> ModelReader::model(const JsonField& model,
                                                SharedVocabulary vocabulary) {
  const std::string type = model_type(model);
  if (type == "Unigram") {
    if (scores_.size() != tokens_.size()) model["vocab"].fail("expected tokens with scores");
    std::optional<TokenId> unknown;
    if (const JsonField field = model["unk_id"]; !field.is_null()) {
      if (field.natural() >= scores_.size()) field.fail("it is not in the vocabulary");
      unknown = static_cast<TokenId>(field.natural());
    }
    return models::unigram(std::move(vocabulary), std::move(scores_), unknown,
                           model["byte_fallback"].flag(false));
  }
  if (type != "BPE" && type != "WordPiece" && type != "WordLevel") model.unsupported();
  model["vocab"].object();
  if (type == "WordLevel") {
    return models::word_level(std::move(vocabulary), model["unk_token"].string());
  }
  if (type == "WordPiece") {
    const JsonField limit = model["max_input_chars_per_word"];
    return models::word_piece(*vocabulary, model["unk_token"].string(),
                              model["continuing_subword_prefix"].string(),
                              limit.is_null() ? SIZE_MAX : limit.natural());
  }
  model["merges"].array();
  models::BpeOptions options = read_bpe_options(model);
  std::vector<Merge> list = merges(*vocabulary, options.prefix.size());
  merge_halves_ = {};
  return models::bpe(std::move(vocabulary), std::move(list), std::move(options));
}

}  // namespace hotops::tokenizer
