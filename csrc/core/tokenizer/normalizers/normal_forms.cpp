// NFC, NFD, NFKC and NFKD.
#include "core/tokenizer/normalizers/character_rule.h"
#include "core/tokenizer/normalizers/parts.h"
#include "core/tokenizer/normalizers/steps.h"

namespace hotops::tokenizer {
namespace {

template <bool kCompatibly, bool kComposed>
class NormalForm final : public CharacterRule {
 public:
  void rewrite(Rewriter& rewriter, size_t end) const override {
    Parts parts;
    for (size_t at = rewriter.position(); at < end;) {
      parts.add_decomposed(read_utf8(rewriter.input(), at), kCompatibly);
    }
    parts.sort_marks();
    if (kComposed) parts.compose_pairs();
    parts.write(rewriter, end);
  }

  bool starts_cluster(const Rewriter& rewriter, size_t position) const override {
    const char32_t code = character_at(rewriter.input(), position);
    const char32_t first = Decomposition(code, kCompatibly).codes()[0];
    return combining_class(first) == 0 && !(kComposed && composes_backward(first));
  }

  // Unicode's quick check: joining two normalized strings gives a normalized one, unless combining
  // marks meet out of order or the second starts with a character that can compose with the first.
  NeighborRule neighbor_rule(char32_t /*code*/, std::string_view result) const override {
    const char32_t first = character_at(result, 0);
    const char32_t last = character_around(result, result.size() - 1);
    NeighborRule neighbor_rule{.trail = combining_class(last),
                               .always = kComposed && composes_backward(first)};
    if (combining_class(first) != 0) neighbor_rule.lead = combining_class(first);
    return neighbor_rule;
  }
};

template <bool kCompatibly, bool kComposed>
Normalizer normal_form() {
  return table_normalizer(std::make_unique<NormalForm<kCompatibly, kComposed>>());
}

}  // namespace

Normalizer nfc_normalizer() { return normal_form<false, true>(); }
Normalizer nfd_normalizer() { return normal_form<false, false>(); }
Normalizer nfkc_normalizer() { return normal_form<true, true>(); }
Normalizer nfkd_normalizer() { return normal_form<true, false>(); }

}  // namespace hotops::tokenizer
