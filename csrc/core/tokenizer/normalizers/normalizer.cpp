#include "core/tokenizer/normalizers/normalizer.h"

#include <algorithm>
#include <array>
#include <string>

#include "core/tokenizer/loader/json_field.h"
#include "core/tokenizer/normalizers/character_rule.h"
#include "core/tokenizer/normalizers/steps.h"
#include "core/tokenizer/unicode/unicode.h"

namespace hotops::tokenizer {
namespace {

Normalizer read_bert(const JsonField& field, Format format) {
  const bool lowercase = field["lowercase"].flag();
  return bert_normalizer({.clean_text = field["clean_text"].flag(),
                          .space_ideographs = field["handle_chinese_chars"].flag(),
                          .strip_accents = field["strip_accents"].flag(lowercase),
                          .lowercase = lowercase,
                          .format = format});
}

Normalizer read_strip(const JsonField& field) {
  return [left = field["strip_left"].flag(), right = field["strip_right"].flag(),
          classes = CharClasses()](Rewriter& rewriter) {
    const std::string_view text = rewriter.input();
    const auto is_space = [&](size_t at) { return classes[character_at(text, at)] == kWhite; };
    size_t begin = 0;
    size_t end = text.size();
    while (left && begin < end && is_space(begin)) begin += utf8_length(text[begin]);
    while (right && begin < end && is_space(character_start(text, end - 1))) {
      end = character_start(text, end - 1);
    }
    if (end - begin == text.size()) return;
    rewriter.drop_to(begin);
    rewriter.keep_to(end);
    rewriter.drop_to(text.size());
  };
}

Normalizer read_prepend(const JsonField& field) {
  return [prefix = field["prepend"].string()](Rewriter& rewriter) { rewriter.prepend(prefix); };
}

// Older files have no "type", or another name for it. Then an option's name identifies the type.
std::string normalizer_type(const JsonField& field) {
  constexpr std::array kTypes = {
      "BertNormalizer", "ByteLevel", "Lowercase", "NFC",      "NFD",   "NFKC",        "NFKD", "Nmt",
      "Precompiled",    "Prepend",   "Replace",   "Sequence", "Strip", "StripAccents"};
  constexpr std::array<std::array<const char*, 2>, 5> kByOption = {
      {{"clean_text", "BertNormalizer"},
       {"strip_left", "Strip"},
       {"normalizers", "Sequence"},
       {"pattern", "Replace"},
       {"prepend", "Prepend"}}};
  for (const char* type : kTypes) {
    if (field["type"].json() == type) return type;
  }
  for (const auto& [option, type] : kByOption) {
    if (!field[option].is_null()) return type;
  }
  field.unsupported();
}

class StepReader {
 public:
  explicit StepReader(Format format) : format_(format) {}

  std::vector<Normalizer> steps;

  void read(const JsonField& field, int depth) {
    constexpr int kMaxSequenceDepth = 16;
    const std::string type = normalizer_type(field);
    if (type != "Sequence") return steps.push_back(read_step(type, field));
    if (depth == kMaxSequenceDepth) field.fail("sequences are nested too deeply");
    const JsonField list = field["normalizers"];
    for (size_t i = 0; i < list.array().size(); ++i) read(list[i], depth + 1);
  }

 private:
  Normalizer read_step(const std::string& type, const JsonField& field) {
    if (type == "Prepend") return read_prepend(field);
    if (type == "Replace") return read_replace(field);
    if (type == "Strip") return read_strip(field);

    // Each remaining type allocates a large table, so limit how many a small file can ask for.
    constexpr int kMaxTables = 32;
    if (++tables_ > kMaxTables) {
      field.fail("more than " + std::to_string(kMaxTables) + " steps that map characters");
    }
    if (type == "BertNormalizer") return read_bert(field, format_);
    if (type == "ByteLevel") return byte_level_normalizer();
    if (type == "Lowercase") return lowercase_normalizer(format_);
    if (type == "NFC") return nfc_normalizer(format_);
    if (type == "NFD") return nfd_normalizer(format_);
    if (type == "NFKC") return nfkc_normalizer(format_);
    if (type == "NFKD") return nfkd_normalizer(format_);
    if (type == "Nmt") return nmt_normalizer();
    if (type == "StripAccents") return strip_accents_normalizer();
    return read_precompiled(field["precompiled_charsmap"]);
  }

  Format format_;
  int tables_ = 0;
};

}  // namespace

std::vector<Normalizer> read_normalizers(const JsonField& field, Format format) {
  StepReader reader(format);
  if (!field.is_null()) reader.read(field, 0);
  return std::move(reader.steps);
}

}  // namespace hotops::tokenizer
