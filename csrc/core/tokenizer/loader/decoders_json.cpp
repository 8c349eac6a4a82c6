#include "core/tokenizer/decoders/decoders.h"
#include "core/tokenizer/loader/json_field.h"
#include "core/tokenizer/regex/pattern.h"

namespace hotops::tokenizer {
namespace {

// Older files have no "type", so infer it from the other fields.
std::string decoder_type(const JsonField& field) {
  constexpr std::pair<const char*, const char*> kByOption[] = {{"suffix", "BPEDecoder"},
                                                               {"prefix", "WordPiece"},
                                                               {"pad_token", "CTC"},
                                                               {"pattern", "Replace"},
                                                               {"start", "Strip"}};
  for (const auto& [option, type] : kByOption) {
    if (field["type"].is_null() && !field[option].is_null()) return type;
  }
  return field["type"].string();
}

Decoder read_decoder(const JsonField& field) {
  const std::string type = decoder_type(field);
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
    return decoders::strip(field["content"].character(), field["start"].natural(),
                           field["stop"].natural());
  }
  if (type == "Replace") {
    return decoders::replace(read_pattern(field["pattern"]), field["content"].string());
  }
  if (type == "Metaspace") {
    const JsonField scheme = field["prepend_scheme"];
    const std::string when = scheme.is_null() ? "always" : scheme.string();
    if (when != "always" && when != "first" && when != "never") scheme.unsupported();
    return decoders::metaspace(field["replacement"].character(),
                               when != "never" && field["add_prefix_space"].flag(true));
  }
  field.unsupported();
}

}  // namespace

std::vector<Decoder> read_decoders(const JsonField& field) {
  if (field.is_null()) return {decoders::fuse(" ")};
  std::vector<Decoder> chain;
  for (const JsonField& each : field.components("decoders")) chain.push_back(read_decoder(each));
  return chain;
}

}  // namespace hotops::tokenizer
