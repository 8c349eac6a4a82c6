// The normalizers that look at one character at a time.
#include "core/tokenizer/normalizers/character_rule.h"
#include "core/tokenizer/normalizers/steps.h"
#include "core/tokenizer/text/byte_level.h"
#include "core/tokenizer/unicode/format2.h"
#include "core/tokenizer/unicode/unicode.h"

namespace hotops::tokenizer {
namespace {

using InsertResult = void (*)(Rewriter& rewriter, size_t source, char32_t code);

template <InsertResult kInsertResult>
class CharacterMap final : public CharacterRule {
 public:
  void rewrite(Rewriter& rewriter, size_t end) const override {
    const size_t source = rewriter.position();
    rewriter.drop_to(end);
    kInsertResult(rewriter, source, character_at(rewriter.input(), source));
  }
};

template <InsertResult kInsertResult>
Normalizer character_map() {
  return table_normalizer(std::make_unique<CharacterMap<kInsertResult>>());
}

void insert_unless_mark(Rewriter& rewriter, size_t source, char32_t code) {
  if (!is_mark(code)) insert_character(rewriter, source, code);
}

void insert_for_nmt(Rewriter& rewriter, size_t source, char32_t code) {
  constexpr std::u32string_view kSpaces =
      U"\t\n\f\r\u1680\u200B\u200C\u200D\u200E\u200F\u2028\u2029\u2581\uFEFF\uFFFD";
  const bool is_control = (code > 0 && code < ' ') || code == 0x7F || code == 0x8F || code == 0x9F;
  if (kSpaces.find(code) != std::u32string_view::npos) {
    rewriter.insert_from(source, " ");
  } else if (!is_control) {
    insert_character(rewriter, source, code);
  }
}

void insert_byte_level_chars(Rewriter& rewriter, size_t source, char32_t /*code*/) {
  const std::string_view text = rewriter.input();
  for (const char byte : text.substr(source, utf8_length(text[source]))) {
    rewriter.insert_from(source, byte_level_char(byte));
  }
}

template <Format kFormat>
void insert_lowercase_of(Rewriter& rewriter, size_t source, char32_t code) {
  insert_lowercase(rewriter, source, code, kFormat);
}

}  // namespace

void insert_lowercase(Rewriter& rewriter, size_t source, char32_t code, Format format) {
  constexpr char32_t kDottedCapitalI = 0x130, kDotAbove = 0x307;
  const char32_t newer = format == Format::kVersion2 ? format2::new_lowercase(code) : 0;
  insert_character(rewriter, source, newer != 0 ? newer : to_lowercase(code));
  if (code == kDottedCapitalI) insert_character(rewriter, source, kDotAbove);
}

Normalizer lowercase_normalizer(Format format) {
  return format == Format::kVersion2 ? character_map<insert_lowercase_of<Format::kVersion2>>()
                                     : character_map<insert_lowercase_of<Format::kVersion1>>();
}

Normalizer strip_accents_normalizer() { return character_map<insert_unless_mark>(); }
Normalizer nmt_normalizer() { return character_map<insert_for_nmt>(); }
Normalizer byte_level_normalizer() { return character_map<insert_byte_level_chars>(); }

}  // namespace hotops::tokenizer
