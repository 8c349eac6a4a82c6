// BertNormalizer's five stages in one pass: remove control characters, put spaces around
// ideographs, apply NFD, strip accents and lowercase.
#include "core/tokenizer/normalizers/character_rule.h"
#include "core/tokenizer/normalizers/parts.h"
#include "core/tokenizer/normalizers/steps.h"
#include "core/tokenizer/unicode/unicode.h"

namespace hotops::tokenizer {
namespace {

class BertRule final : public CharacterRule {
 public:
  explicit BertRule(const BertOptions& options) : options_(options) {}

  void rewrite(Rewriter& rewriter, size_t end) const override {
    const std::string_view text = rewriter.input();
    size_t next = rewriter.position();
    Parts parts(options_.format);
    for (size_t at = next; at < end;) add_parts(read_utf8(text, at), parts);
    parts.sort_marks();

    rewriter.drop_to(end);
    size_t source = next;
    for (const Part& part : parts.items) {
      if (part.taken > 0) {
        do {
          source = next;
        } while (is_cleaned_away(read_utf8(text, next)));
      }
      if (options_.strip_accents && is_bert_accent(part.code)) continue;
      if (options_.lowercase) {
        insert_lowercase(rewriter, source, part.code, options_.format);
      } else {
        insert_character(rewriter, source, part.code);
      }
    }
  }

  // Marks are reordered across the controls that cleaning removes.
  bool starts_cluster(const Rewriter& rewriter, size_t position) const override {
    if (!options_.strip_accents) return true;
    const char32_t code = character_at(rewriter.input(), position);
    const char32_t first = Decomposition(code, false, options_.format).codes()[0];
    return !is_cleaned_away(code) && combining_class(first, options_.format) == 0;
  }

  // Reordering only matters for the few combining marks that survive accent stripping.
  NeighborRule neighbor_rule(char32_t /*code*/, std::string_view result) const override {
    bool has_mark = false;
    for (size_t at = 0; at < result.size();)
      has_mark |= combining_class(read_utf8(result, at), options_.format) != 0;
    return {.always = options_.strip_accents && has_mark};
  }

 private:
  bool is_cleaned_away(char32_t code) const { return options_.clean_text && is_bert_control(code); }

  void add_parts(char32_t code, Parts& parts) const {
    if (is_cleaned_away(code)) return;
    if (options_.clean_text && classes_[code] == kWhite) code = ' ';
    const bool is_spaced = options_.space_ideographs && is_bert_ideograph(code);
    const size_t taken = is_spaced ? 0 : 1;
    if (is_spaced) parts.items.push_back({.code = ' ', .taken = 1});
    if (options_.strip_accents) {
      parts.add_decomposed(code, false, taken);
    } else {
      parts.items.push_back({.code = code, .taken = taken});
    }
    if (is_spaced) parts.items.push_back({.code = ' '});
  }

  BertOptions options_;
  CharClasses classes_;
};

}  // namespace

Normalizer bert_normalizer(const BertOptions& options) {
  return table_normalizer(std::make_unique<BertRule>(options));
}

}  // namespace hotops::tokenizer
