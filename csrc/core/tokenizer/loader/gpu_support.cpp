#include "core/tokenizer/loader/gpu_support.h"

#include "core/tokenizer/loader/json_field.h"

namespace hotops::tokenizer {
namespace {

[[noreturn]] void refuse_on_gpu(const JsonField& part, const std::string& name) {
  part.fail(
      name +
      " is not supported on a GPU, which runs byte-level BPE with the regex of GPT-2, cl100k, "
      "o200k, Tekken or DeepSeek, and no normalizer but NFC. Encode on the CPU");
}

std::string type_of_part(const JsonField& part, const std::string& if_absent) {
  return part["type"].json().is_string() ? part["type"].string() : if_absent;
}

[[noreturn]] void refuse_pre_tokenizer(const JsonField& root) {
  if (const JsonField field = root["piece_normalizer"]; !field.is_null()) {
    refuse_on_gpu(field, type_of_part(field, "this part"));
  }
  std::string types;
  for (const JsonField& step : root["pre_tokenizer"].components("pretokenizers")) {
    const std::string type = type_of_part(step, "this part");
    if (type != "Split" && type != "ByteLevel") refuse_on_gpu(step, type);
    if (step["add_prefix_space"].flag(false)) refuse_on_gpu(step["add_prefix_space"], "true");
    types += (types.empty() ? "this " : ", then this ") + type;
  }
  refuse_on_gpu(root["pre_tokenizer"], types.empty() ? "a file without one" : types);
}

}  // namespace

void check_gpu_support(const Pipeline& pipeline, const CachePlan& plan) {
  const JsonField::Json settings = JsonField::Json::parse(pipeline.settings);
  const JsonField root(settings);
  const JsonField model = root["model"];
  if (const std::string type = type_of_part(model, "BPE"); type != "BPE")
    refuse_on_gpu(model, type);
  for (const JsonField& step : root["normalizer"].components("normalizers")) {
    if (step["type"].json() != "NFC") refuse_on_gpu(step, type_of_part(step, "this part"));
  }
  const std::vector<PreTokenizer>& steps = pipeline.pre_tokenizers;
  if (steps.size() != 2 || !steps[0].only_splits || !steps[0].splitter->word_rule() ||
      !steps[1].is_byte_level) {
    refuse_pre_tokenizer(root);
  }
  if (plan.raw_model) return;
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[affix].is_null() && !model[affix].string().empty()) {
      refuse_on_gpu(model[affix], model[affix].json().dump());
    }
  }
  refuse_on_gpu(model, "a model other than a BPE with a token for every byte");
}

}  // namespace hotops::tokenizer
