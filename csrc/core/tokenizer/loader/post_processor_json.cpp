#include "core/tokenizer/loader/post_processor_json.h"

#include <algorithm>

namespace hotops::tokenizer {
namespace {

constexpr size_t kMaxTemplateLength = 1 << 12;
constexpr uint64_t kMaxPadding = 1 << 24;

// Chained post-processors pass on a list of sequences. The next one treats a list of two as a pair.
using Sequences = std::vector<Template>;

uint64_t at_most(const JsonField& field, uint64_t limit) {
  if (field.natural() > limit) field.fail("the limit is " + std::to_string(limit));
  return field.natural();
}

TokenId read_id(const JsonField& field) { return static_cast<TokenId>(at_most(field, INT32_MAX)); }

TokenId id_in_pair(const JsonField& token_and_id) {
  if (token_and_id.array().size() != 2) token_and_id.fail("expected a token and its id");
  return read_id(token_and_id[1]);
}

bool is_left(const JsonField& direction) {
  if (direction.is_null() || direction.string() == "Right") return false;
  if (direction.string() != "Left") direction.unsupported();
  return true;
}

void check_length(const JsonField& processor, const Sequences& sequences) {
  size_t length = 0;
  for (const Template& sequence : sequences) length += sequence.size() + 1;
  if (length > kMaxTemplateLength) processor.fail("the template is too long");
}

// Applies a TemplateProcessing: its "single" template to one input, or its "pair" template to two.
Sequences fill_template(const JsonField& processor, const Sequences& inputs, bool with_special) {
  if (inputs.empty() || inputs.size() > 2) processor.fail("it must get one or two sequences");
  const JsonField parts = processor[inputs.size() == 1 ? "single" : "pair"];
  Sequences outputs;
  for (size_t i = 0; i < parts.array().size(); ++i) {
    if (const JsonField sequence = parts[i]["Sequence"]; !sequence.is_null()) {
      const std::string name = sequence["id"].string();
      if (name != "A" && (name != "B" || inputs.size() == 1)) sequence["id"].unsupported();
      outputs.push_back(inputs[name == "A" ? 0 : 1]);
    } else if (with_special) {
      const JsonField ids =
          processor["special_tokens"][parts[i]["SpecialToken"]["id"].string()]["ids"];
      Template& special = outputs.emplace_back();
      for (size_t j = 0; j < ids.array().size(); ++j) special.push_back(read_id(ids[j]));
    }
    check_length(processor, outputs);
  }
  return outputs;
}

// Applies one post-processor to the templates that the earlier ones built.
Sequences process(const JsonField& processor, Sequences sequences, bool with_special) {
  // Older files have no "type", so infer it from the other fields.
  const std::string type = !processor["type"].is_null()          ? processor["type"].string()
                           : !processor["single"].is_null()      ? "TemplateProcessing"
                           : processor["trim_offsets"].is_null() ? "BertProcessing"
                                                                 : "RobertaProcessing";
  if (type == "ByteLevel") return sequences;
  if (type == "TemplateProcessing") return fill_template(processor, sequences, with_special);
  if (type != "BertProcessing" && type != "RobertaProcessing") processor.unsupported();
  const TokenId first = id_in_pair(processor["cls"]);
  const TokenId separator = id_in_pair(processor["sep"]);
  for (size_t i = 0; with_special && i < sequences.size(); ++i) {
    if (i == 0 || type == "RobertaProcessing") {
      sequences[i].insert(sequences[i].begin(), i == 0 ? first : separator);
    }
    sequences[i].push_back(separator);
  }
  check_length(processor, sequences);
  return sequences;
}

Template joined(const Sequences& sequences) {
  Template all;
  for (const Template& sequence : sequences) {
    all.insert(all.end(), sequence.begin(), sequence.end());
  }
  return all;
}

Truncation read_truncation(const JsonField& field) {
  const std::string strategy = field["strategy"].string();
  if (strategy != "LongestFirst" && strategy != "OnlyFirst" && strategy != "OnlySecond") {
    field["strategy"].unsupported();
  }
  return {field["max_length"].natural(), is_left(field["direction"]), strategy == "OnlySecond"};
}

Padding read_padding(const JsonField& field) {
  Padding padding{std::nullopt, 1, read_id(field["pad_id"]), is_left(field["direction"])};
  if (field["strategy"].json() != "BatchLongest") {
    padding.length = at_most(field["strategy"]["Fixed"], kMaxPadding);
  }
  if (const JsonField multiple = field["pad_to_multiple_of"]; !multiple.is_null()) {
    padding.multiple = std::max<size_t>(at_most(multiple, kMaxPadding), 1);
  }
  return padding;
}

}  // namespace

PostProcessor read_post_processor(const JsonField& root) {
  PostProcessor post_processor;
  const Sequences text{{kNoToken}};
  std::array<Sequences, 2> results{text, text};
  for (const JsonField& processor : root["post_processor"].components("processors")) {
    results[0] = process(processor, std::move(results[0]), false);
    results[1] = process(processor, std::move(results[1]), true);
    post_processor.reserved += std::ranges::count_if(joined(process(processor, text, true)),
                                                     [](TokenId id) { return id != kNoToken; });
  }
  post_processor.templates = {joined(results[0]), joined(results[1])};
  if (!root["truncation"].is_null())
    post_processor.truncation = read_truncation(root["truncation"]);
  if (!root["padding"].is_null()) post_processor.padding = read_padding(root["padding"]);
  return post_processor;
}

}  // namespace hotops::tokenizer
