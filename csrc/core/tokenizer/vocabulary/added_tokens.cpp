#include "core/tokenizer/vocabulary/added_tokens.h"

#include "core/tokenizer/unicode/unicode.h"

namespace hotops::tokenizer {
namespace {

bool is_whole_word(std::string_view text, Span match, Format format) {
  const auto is_word = [&](size_t position) {
    return is_word_character(character_around(text, position), format);
  };
  return (match.begin == 0 || !is_word(match.begin - 1)) &&
         (match.end == text.size() || !is_word(match.end));
}

// Extends a match over adjacent white space, for lstrip and rstrip. `done` is the end of the
// previous token, whose rstrip may already have consumed the start of this match.
Span with_white_space(const AddedToken& token, std::string_view text, Span match, size_t done) {
  const auto is_white = [&](size_t position) {
    return (CharClasses()[character_around(text, position)] & kWhite) != 0;
  };
  if (token.lstrip) {
    while (match.begin > done && is_white(match.begin - 1)) --match.begin;
    match.begin = std::max(match.begin, done);
  }
  if (token.rstrip) {
    match.end = std::max(match.end, done);
    while (match.end < text.size() && is_white(match.end)) ++match.end;
  }
  return match;
}

}  // namespace

AddedTokens::AddedTokens(std::vector<AddedToken> tokens, Format format)
    : tokens_(std::move(tokens)), format_(format) {
  std::vector<Trie::Key> keys;
  for (size_t i = 0; i < tokens_.size(); ++i) {
    if (tokens_[i].content.empty()) continue;
    keys.push_back({tokens_[i].content, static_cast<TokenId>(i)});
    filter_.add(tokens_[i].content);
  }
  contents_ = Trie(std::move(keys));
}

void AddedTokens::split(const Piece& piece, bool skip_special,
                        FunctionRef<void(TokenId, const Piece&)> on_token,
                        FunctionRef<void(const Piece&)> on_rest) const {
  const std::string_view text = piece.text;
  size_t done = 0;
  for (size_t at = filter_.next_candidate(text, 0); at < text.size();) {
    const Trie::Prefix found = contents_.longest_prefix(text.substr(at));
    const Span match{at, at + found.length};
    at = filter_.next_candidate(text, std::max(match.end, at + 1));
    if (found.length == 0) continue;
    const AddedToken& token = tokens_[found.value];
    if (skip_special && token.special) continue;
    // Format 2.0 looks again inside a match that is no whole word, but not in stripped white space.
    const bool is_format2 = format_ == Format::kVersion2;
    if (token.single_word && !is_whole_word(text, match, format_)) {
      if (is_format2) at = filter_.next_candidate(text, match.begin + 1);
      continue;
    }

    const auto [begin, end] = with_white_space(token, text, match, done);
    if (begin > done) on_rest(piece.slice(done, begin));
    if (begin < end) on_token(token.id, piece.slice(begin, end));
    done = end;
    if (is_format2 && at < done) at = filter_.next_candidate(text, done);
  }
  if (done < text.size()) on_rest(piece.slice(done, text.size()));
}

}  // namespace hotops::tokenizer
