// NFC, NFD, NFKC and NFKD.
#include "core/tokenizer/normalizers/character_rule.h"
#include "core/tokenizer/normalizers/parts.h"
#include "core/tokenizer/normalizers/steps.h"

namespace hotops::tokenizer {
namespace {

template <bool kCompatibly, bool kComposed>
class NormalForm final : public CharacterRule {
 public:
  explicit NormalForm(Format format) : format_(format) {}

  void rewrite(Rewriter& rewriter, size_t end) const override {
    Parts parts(format_);
    for (size_t at = rewriter.position(); at < end;) {
      parts.add_decomposed(read_utf8(rewriter.input(), at), kCompatibly);
    }
    parts.sort_marks();
    if (kComposed) parts.compose_pairs();
    parts.write(rewriter, end);
  }

  bool starts_cluster(const Rewriter& rewriter, size_t position) const override {
    const char32_t first = first_part(character_at(rewriter.input(), position));
    return combining_class(first, format_) == 0 &&
           !(kComposed && composes_backward(first, format_));
  }

  // Unicode's quick check: joining two normalized strings gives a normalized one, unless combining
  // marks meet out of order or the second starts with a character that can compose with the first.
  NeighborRule neighbor_rule(char32_t /*code*/, std::string_view result) const override {
    const char32_t first = first_part(character_at(result, 0));
    const char32_t last = character_around(result, result.size() - 1);
    NeighborRule neighbor_rule{.trail = combining_class(last, format_),
                               .always = kComposed && composes_backward(first, format_)};
    if (combining_class(first, format_) != 0) neighbor_rule.lead = combining_class(first, format_);
    return neighbor_rule;
  }

 private:
  char32_t first_part(char32_t code) const {
    return Decomposition(code, kCompatibly, format_).codes()[0];
  }

  Format format_;
};

template <bool kCompatibly, bool kComposed>
Normalizer normal_form(Format format) {
  return table_normalizer(std::make_unique<NormalForm<kCompatibly, kComposed>>(format));
}

}  // namespace

Normalizer nfc_normalizer(Format format) { return normal_form<false, true>(format); }
Normalizer nfd_normalizer(Format format) { return normal_form<false, false>(format); }
Normalizer nfkc_normalizer(Format format) { return normal_form<true, true>(format); }
Normalizer nfkd_normalizer(Format format) { return normal_form<true, false>(format); }

}  // namespace hotops::tokenizer
