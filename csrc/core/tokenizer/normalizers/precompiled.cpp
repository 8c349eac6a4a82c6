// The Precompiled normalizer as Hugging Face's tokenizers applies it, which differs from
// SentencePiece itself. A grapheme of under six bytes that starts with a key is replaced whole. Any
// other is mapped character by character.
#include <algorithm>

#include "core/tokenizer/normalizers/character_rule.h"
#include "core/tokenizer/normalizers/charsmap.h"
#include "core/tokenizer/normalizers/parts.h"
#include "core/tokenizer/normalizers/steps.h"

namespace hotops::tokenizer {
namespace {

constexpr size_t kLongGrapheme = 6;

size_t count_characters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, is_continuation);
}

class PrecompiledRule final : public CharacterRule {
 public:
  explicit PrecompiledRule(const JsonField& charsmap) : map_(charsmap) {}

  void rewrite(Rewriter& rewriter, size_t end) const override {
    const std::string_view text = rewriter.input().substr(0, end);
    if (!rewriter.tracks_origins()) {
      Buffer<char>& output = rewriter.output();
      map_grapheme(text.substr(rewriter.position()),
                   [&](std::string_view, std::string_view after) { output.append(after); });
      return rewriter.drop_to(end);
    }
    Parts parts(Format::kVersion1);  // Either would do, as nothing is decomposed here.
    size_t begin = rewriter.position();
    for (size_t at = begin; at < end;) {
      at += utf8_length(text[at]);
      if (at < end && !is_grapheme_boundary(text, at)) continue;
      map_grapheme(text.substr(begin, at - begin),
                   [&](auto before, auto after) { add_parts(before, after, parts); });
      begin = at;
    }
    parts.write(rewriter, end);
  }

  // Removing a character shifts origins beyond its grapheme, so when origins are tracked the whole
  // text is one cluster.
  bool starts_cluster(const Rewriter& rewriter, size_t position) const override {
    return !rewriter.tracks_origins() && is_grapheme_boundary(rewriter.input(), position);
  }

  // Two characters interact if they could begin a short grapheme that starts with a key.
  NeighborRule neighbor_rule(char32_t code, std::string_view /*result*/) const override {
    std::array<char, 4> bytes{};
    const std::string_view character(bytes.data(), write_utf8(code, bytes.data()));
    NeighborRule neighbor_rule;
    if (attaches_backward(code)) neighbor_rule.lead = character.size();
    if (map_.match(character).meets_key) {
      neighbor_rule.trail = kLongGrapheme - character.size();
      neighbor_rule.always = code == '\r' || attaches_forward(code);
    }
    return neighbor_rule;
  }

 private:
  template <class Replace>
  void map_grapheme(std::string_view grapheme, const Replace& replace) const {
    if (grapheme.size() < kLongGrapheme) {
      if (const auto whole = map_.match(grapheme).replacement) return replace(grapheme, *whole);
    }
    while (!grapheme.empty()) {
      const std::string_view character = grapheme.substr(0, utf8_length(grapheme[0]));
      replace(character, map_.match(character).replacement.value_or(character));
      grapheme.remove_prefix(character.size());
    }
  }

  // Pairs input and output characters one to one, and the latest part consumes any extra input. At
  // the start of the text there is no such part, so all later origins lag, as in `tokenizers`.
  static void add_parts(std::string_view before, std::string_view after, Parts& parts) {
    size_t unpaired = count_characters(before);
    for (size_t at = 0; at < after.size();) {
      const size_t taken = std::min<size_t>(unpaired, 1);
      parts.items.push_back({.code = read_utf8(after, at), .taken = taken});
      unpaired -= taken;
    }
    if (!parts.items.empty()) parts.items.back().taken += unpaired;
  }

  Charsmap map_;
};

}  // namespace

Normalizer read_precompiled(const JsonField& charsmap) {
  return table_normalizer(std::make_unique<PrecompiledRule>(charsmap));
}

}  // namespace hotops::tokenizer
