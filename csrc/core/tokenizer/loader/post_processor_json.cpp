#include "core/tokenizer/loader/post_processor_json.h"

#include <algorithm>

namespace hotops::tokenizer {
namespace {

constexpr size_t kMaxTemplateLength = 1 << 12;
constexpr size_t kMaxTokenLength = 1 << 10;
constexpr uint64_t kMaxPadding = 1 << 24;

// Chained post-processors pass on a list of sequences. The next one treats a list of two as a pair.
using Sequences = std::vector<Template>;

uint64_t at_most(const JsonField& field, uint64_t limit) {
  if (field.natural() > limit) field.fail("the limit is " + std::to_string(limit));
  return field.natural();
}

TokenId read_id(const JsonField& field) { return static_cast<TokenId>(at_most(field, INT32_MAX)); }

uint32_t read_type_id(const JsonField& field) {
  return field.is_null() ? 0 : static_cast<uint32_t>(at_most(field, UINT32_MAX));
}

Slot special_slot(const JsonField& token, const JsonField& id, uint32_t type_id) {
  if (token.string().size() > kMaxTokenLength) token.fail("the token is too long");
  return {.id = read_id(id), .token = token.string(), .type_id = type_id};
}

Slot special_slot(const JsonField& token_and_id) {
  if (token_and_id.array().size() != 2) token_and_id.fail("expected a token and its id");
  return special_slot(token_and_id[0], token_and_id[1], 0);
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

enum class ProcessorKind { kByteLevel, kTemplate, kBert, kRoberta };

// Older files have no "type", so Hugging Face's tokenizers goes by the other fields.
ProcessorKind kind_of(const JsonField& processor) {
  const std::string type = processor["type"].is_null() ? "" : processor["type"].string();
  if (type == "ByteLevel") return ProcessorKind::kByteLevel;
  if (type == "TemplateProcessing" || (type.empty() && !processor["single"].is_null())) {
    return ProcessorKind::kTemplate;
  }
  if (!type.empty() && type != "BertProcessing" && type != "RobertaProcessing") {
    processor.unsupported();
  }
  const bool is_bert =
      processor["trim_offsets"].is_null() || processor["add_prefix_space"].is_null();
  return is_bert ? ProcessorKind::kBert : ProcessorKind::kRoberta;
}

// A template's special token may stand for several ids.
Template read_special_token(const JsonField& processor, const JsonField& piece) {
  const JsonField entry = processor["special_tokens"][piece["id"].string()];
  const JsonField ids = entry["ids"];
  const JsonField tokens = entry["tokens"];
  if (tokens.array().size() != ids.array().size()) tokens.fail("expected one token for each id");
  Template slots;
  for (size_t i = 0; i < ids.array().size(); ++i) {
    slots.push_back(special_slot(tokens[i], ids[i], read_type_id(piece["type_id"])));
  }
  return slots;
}

// Format 2.0 gives the ids in the template itself.
Template read_listed_ids(const JsonField& piece) {
  const JsonField ids = piece["ids"];
  const JsonField tokens = piece["tokens"];
  const bool has_tokens = tokens.json().size() == ids.array().size();
  Template slots;
  for (size_t i = 0; i < ids.array().size(); ++i) {
    slots.push_back({.id = read_id(ids[i]),
                     .token = has_tokens ? tokens[i].string() : "",
                     .type_id = read_type_id(piece["type_id"])});
  }
  return slots;
}

// Applies a TemplateProcessing: its "single" template to one input, or its "pair" template to two.
Sequences fill_template(const JsonField& processor, const Sequences& inputs, bool with_special) {
  if (inputs.empty() || inputs.size() > 2) processor.fail("it must get one or two sequences");
  const JsonField pieces = processor[inputs.size() == 1 ? "single" : "pair"];
  Sequences outputs;
  for (size_t i = 0; i < pieces.array().size(); ++i) {
    const JsonField piece = pieces[i];
    const bool is_flat = !piece["seq"].is_null();  // As in format 2.0.
    if (const JsonField sequence = is_flat ? piece : piece["Sequence"]; !sequence.is_null()) {
      const JsonField id = sequence[is_flat ? "seq" : "id"];
      const std::string& name = id.string();
      if (name != "A" && (name != "B" || inputs.size() == 1)) id.unsupported();
      const uint32_t type_id = read_type_id(sequence["type_id"]);
      for (Slot& slot : outputs.emplace_back(inputs[name == "A" ? 0 : 1])) slot.type_id = type_id;
    } else if (with_special) {
      outputs.push_back(piece["ids"].is_null()
                            ? read_special_token(processor, piece["SpecialToken"])
                            : read_listed_ids(piece));
    }
    check_length(processor, outputs);
  }
  return outputs;
}

// BERT makes `cls A sep B sep`, with type 1 from B on. RoBERTa makes `cls A sep sep B sep`, all of
// type 0.
Sequences add_separators(const JsonField& processor, Sequences sequences, bool with_special) {
  const bool is_roberta = kind_of(processor) == ProcessorKind::kRoberta;
  const Slot cls = special_slot(processor["cls"]);
  const Slot sep = special_slot(processor["sep"]);
  for (size_t i = 0; i < sequences.size(); ++i) {
    Template& sequence = sequences[i];
    for (Slot& slot : sequence) {
      if (is_roberta) slot.type_id = 0;
      if (is_roberta && with_special) slot.overflow_type_id = 0;
    }
    if (!with_special) continue;
    if (i == 0 || is_roberta) sequence.insert(sequence.begin(), i == 0 ? cls : sep);
    sequence.emplace_back(sep).type_id = i > 0 && !is_roberta ? 1 : 0;
  }
  check_length(processor, sequences);
  return sequences;
}

// Applies one post-processor to the templates that the earlier ones built.
Sequences process(const JsonField& processor, Sequences sequences, bool with_special) {
  const ProcessorKind kind = kind_of(processor);
  if (kind == ProcessorKind::kByteLevel) return sequences;
  if (kind == ProcessorKind::kTemplate) return fill_template(processor, sequences, with_special);
  return add_separators(processor, std::move(sequences), with_special);
}

Truncation::Strategy read_strategy(const JsonField& field) {
  if (field.string() == "LongestFirst") return Truncation::Strategy::kLongestFirst;
  if (field.string() == "OnlyFirst") return Truncation::Strategy::kOnlyFirst;
  if (field.string() == "OnlySecond") return Truncation::Strategy::kOnlySecond;
  field.unsupported();
}

Truncation read_truncation(const JsonField& field) {
  return {.length = field["max_length"].natural(),
          .stride = field["stride"].is_null() ? 0 : at_most(field["stride"], INT64_MAX),
          .strategy = read_strategy(field["strategy"]),
          .drops_left = is_left(field["direction"])};
}

Padding read_padding(const JsonField& field) {
  Padding padding{.length = std::nullopt,
                  .multiple = std::nullopt,
                  .id = read_id(field["pad_id"]),
                  .type_id = read_type_id(field["pad_type_id"]),
                  .token = field["pad_token"].is_null() ? "[PAD]" : field["pad_token"].string(),
                  .on_left = is_left(field["direction"])};
  if (field["strategy"].json() != "BatchLongest") {
    padding.length = at_most(field["strategy"]["Fixed"], kMaxPadding);
  }
  if (const JsonField multiple = field["pad_to_multiple_of"]; !multiple.is_null()) {
    padding.multiple = at_most(multiple, kMaxPadding);
  }
  return padding;
}

}  // namespace

Template read_template(const JsonField& root, bool is_pair, bool with_special) {
  Sequences sequences{Template(1)};
  if (is_pair) sequences.push_back({Slot{.text = 1, .type_id = 1, .overflow_type_id = 1}});
  for (const JsonField& processor : root["post_processor"].components("processors")) {
    sequences = process(processor, std::move(sequences), with_special);
  }
  Template all;
  for (const Template& sequence : sequences) {
    all.insert(all.end(), sequence.begin(), sequence.end());
  }
  return all;
}

PostProcessor read_post_processor(const JsonField& root) {
  PostProcessor result;
  result.templates = {read_template(root, false, false), read_template(root, false, true)};
  for (const JsonField& processor : root["post_processor"].components("processors")) {
    for (const Template& sequence : process(processor, {Template(1)}, true)) {
      result.reserved += std::ranges::count_if(sequence, &Slot::is_special);
    }
    const ProcessorKind kind = kind_of(processor);
    const bool can_trim = kind == ProcessorKind::kByteLevel || kind == ProcessorKind::kRoberta;
    if (can_trim && processor["trim_offsets"].flag(false)) {
      result.trims.push_back(processor["add_prefix_space"].flag(true));
    }
  }
  if (!root["truncation"].is_null()) result.truncation = read_truncation(root["truncation"]);
  if (!root["padding"].is_null()) result.padding = read_padding(root["padding"]);
  return result;
}

}  // namespace hotops::tokenizer
