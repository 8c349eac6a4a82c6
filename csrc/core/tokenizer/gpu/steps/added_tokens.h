// The steps that find added tokens, as AddedTokens::split does.
//
// Which of two overlapping matches wins depends on the matches before them. So the first step marks
// every position where a token matches. In the second, one thread walks each chain of overlapping
// matches from its first, and most chains are a single match.
#pragma once

#include "core/tokenizer/format.h"
#include "core/tokenizer/gpu/steps/batch.h"
#include "core/tokenizer/gpu/steps/character_traits.h"
#include "core/tokenizer/unicode/unicode.h"
#include "core/tokenizer/unicode/utf8.h"
#include "core/tokenizer/vocabulary/added_tokens.h"

namespace hotops::tokenizer::gpu {

// An AddedToken without its content.
struct TokenOptions {
  TokenId id;
  bool special;
  bool single_word;
  bool lstrip;
  bool rstrip;
};

// The tokens that are matched in raw text, or those that are matched in normalized text.
struct TokenSet {
  const Trie::Node* contents = nullptr;  // Null if there are none.
  const TokenOptions* options = nullptr;
  int64_t longest = 0;

  HOTOPS_HOST_DEVICE TokenId id_of(std::string_view content) const {
    return options[Trie::longest_prefix(contents, content).value].id;
  }
};

struct TokenMatcher {
  struct Match {
    int64_t end;
    TokenId index;
  };

  Batch batch;
  TokenSet tokens;
  Mask edges;

  // The longest token at `begin` that crosses no edge. If there is none, it ends at `begin`.
  HOTOPS_HOST_DEVICE Match operator()(int64_t begin) const {
    const Match match = within(begin, batch.size);
    const int64_t edge = edges.next(begin + 1, match.end);
    return edge < match.end ? within(begin, edge) : match;
  }

  HOTOPS_HOST_DEVICE Match within(int64_t begin, int64_t end) const {
    const Trie::Prefix prefix = Trie::longest_prefix(tokens.contents, batch.view(begin, end));
    return {begin + static_cast<int64_t>(prefix.length), prefix.value};
  }
};

// One item for each block.
struct FindMatches {
  TokenMatcher match_at;
  Mask taken;
  Mask matches;

  HOTOPS_HOST_DEVICE void operator()(int64_t block) const {
    const int64_t end = std::min((block + 1) * kMaskBits, match_at.batch.size);
    uint32_t found = 0;
    for (int64_t at = block * kMaskBits; at < end; ++at) {
      if (match_at(at).end > at) found |= Mask::bit_of(at);
    }
    matches.blocks[block] = found & ~taken.blocks[block];
  }
};

// One item for each block. White space that a token strips becomes a word without ids.
struct ChooseMatches {
  TokenMatcher match_at;
  Mask matches;
  CharClasses classes;
  const CharacterTraits* traits;  // Not null if a token has single_word.
  Format format;
  bool skip_special;
  Mask new_edges;  // Starts as a copy of the matcher's, which other threads are reading.
  Mask taken;
  Mask token_starts;

  HOTOPS_HOST_DEVICE void operator()(int64_t block) const {
    for (uint32_t rest = matches.blocks[block]; rest != 0; rest &= rest - 1) {
      const int64_t at = block * kMaskBits + lowest_bit(rest);
      if (!is_inside_a_match(at) && !walk_chain(at)) match_at.batch.leave_to_cpu(at);
    }
  }

  HOTOPS_HOST_DEVICE bool is_inside_a_match(int64_t position) const {
    for (int64_t at = position - 1; at >= 0 && position - at < match_at.tokens.longest; --at) {
      if (matches.has(at) && match_at(at).end > position) return true;
    }
    return false;
  }

  // Returns false if it gives up.
  HOTOPS_HOST_DEVICE bool walk_chain(int64_t first) const {
    int64_t chain_end = first + 1;
    int64_t resume = first;
    for (int64_t at = first; at < chain_end; at = matches.next(at + 1, chain_end)) {
      if (at - first > kMaxSerialBytes) return false;
      const TokenMatcher::Match match = match_at(at);
      chain_end = std::max(chain_end, match.end);
      if (at < resume) continue;
      resume = match.end;
      const TokenOptions token = match_at.tokens.options[match.index];
      if (skip_special && token.special) continue;
      if (token.single_word && (touches_word(at, at - 1) || touches_word(match.end, match.end))) {
        if (format == Format::kVersion2) resume = at + 1;
      } else if (!take(token, at, match.end)) {
        return false;
      }
    }
    return true;
  }

  // Gives up if another match touches the stripped white space: the order would then matter.
  HOTOPS_HOST_DEVICE bool take(TokenOptions token, int64_t begin, int64_t end) const {
    int64_t first = begin;
    int64_t last = end;
    for (; token.lstrip && touches_space(first, first - 1); --first) {
      if (begin - first > kMaxWordBytes || matches.has(first - 1)) return false;
    }
    if (first < begin && is_inside_a_match(first)) return false;
    for (; token.rstrip && touches_space(last, last); ++last) {
      if (last - end > kMaxWordBytes || matches.has(last)) return false;
    }
    new_edges.set(first);
    new_edges.set(begin);
    new_edges.set(end);
    new_edges.set(last);
    taken.set(first, last);
    token_starts.set(begin);
    return true;
  }

  // Each asks about the byte at `neighbour`, which is on one side of `point`.
  HOTOPS_HOST_DEVICE bool touches_word(int64_t point, int64_t neighbour) const {
    return !match_at.edges.has(point) && traits[code_at(neighbour)].is(CharacterTraits::kInWords);
  }
  HOTOPS_HOST_DEVICE bool touches_space(int64_t point, int64_t neighbour) const {
    return !match_at.edges.has(point) && (classes[code_at(neighbour)] & kWhite) != 0;
  }

  HOTOPS_HOST_DEVICE char32_t code_at(int64_t position) const {
    return character_around(match_at.batch.view(0, match_at.batch.size), position);
  }
};

}  // namespace hotops::tokenizer::gpu
