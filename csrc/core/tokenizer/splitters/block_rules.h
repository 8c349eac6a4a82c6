// The known patterns, 64 bytes at a time. Whether a word starts at a character mostly depends on
// its neighbours alone. Where it may not, a rule casts doubt, at or before its first wrong bit.
#pragma once

#include <utility>

#include "core/tokenizer/splitters/class_masks.h"
#include "core/tokenizer/splitters/word_ends.h"

namespace hotops::tokenizer {

struct Guess {
  uint64_t starts;
  uint64_t doubts;

  Guess operator|(Guess other) const { return {starts | other.starts, doubts | other.doubts}; }
};

// Remembers a mask from one block to the next.
class Trail {
 public:
  // The bytes that come right after one in `mask`.
  uint64_t operator()(uint64_t mask) { return follows(mask, std::exchange(before_, mask)); }

 private:
  uint64_t before_ = 0;
};

// Of a run of white space, the last character starts a word if `may_follow` comes after it.
inline Guess last_of_white_space(const ClassMasks& now, uint64_t after_white, uint64_t may_follow) {
  return {now.white & ~now.wide & may_follow,
          now.white & now.wide & ~now.continuation & after_white};
}

// \s*[\r\n]+|\s+(?!\S)|\s+, where a word of punctuation takes the newlines after it.
class WhiteSpaceRule {
 public:
  Guess operator()(const ClassMasks& now, uint64_t after_punctuation, uint64_t may_follow) {
    const uint64_t after_white = white_(now.white);
    const uint64_t after_newline = newline_(now.newline);
    const uint64_t blank = now.white & ~now.newline;
    after_blank = after_white & ~after_newline;
    Guess guess = last_of_white_space(now, after_white, may_follow & ~now.newline);
    guess.starts |= now.white & ~after_white & ~(now.newline & after_punctuation);

    // An indent starts a word unless another newline ends it. The sum carries to each one's end.
    const uint64_t indents = blank & after_newline;
    const uint64_t ends = blank + indents;
    guess.starts |= indents;
    if ((ends & now.newline) != 0) guess.doubts |= indents;
    if (ends < blank) guess.doubts |= std::bit_floor(indents);
    return guess;
  }

  uint64_t after_blank = 0;  // After white space that is no newline, in the last block.

 private:
  Trail white_, newline_;
};

template <int kMostDigits>
class NumberRule {
 public:
  Guess operator()(const ClassMasks& now) {
    const uint64_t firsts = now.number & ~now.continuation;
    if (kMostDigits == 1) return {firsts, 0};
    const uint64_t before = std::exchange(before_, now.number);
    const uint64_t later = firsts & follows(now.number, before);
    return {firsts ^ later,
            later & follows(now.number, before, 2) & follows(now.number, before, 3)};
  }

 private:
  uint64_t before_ = 0;
};

// What cl100k and o200k share: letters with one character before them, digits, punctuation with a
// space before it, and white space.
template <int kMostDigits>
class LeadingCharacterRules {
 public:
  Guess operator()(const ClassMasks& now, const ClassMasks& next, uint64_t letter) {
    const uint64_t other = ~(letter | now.number | now.white);
    after_other = other_(other);
    after_letter = letter_(letter);
    other_starts = other & ~after_other & ~space_(now.space);
    uint64_t leaders = other_starts;
    for (int byte = 0; byte < 3; ++byte) leaders |= follows(leaders, leaders_) & now.continuation;
    const uint64_t after_leader = follows(leaders, std::exchange(leaders_, leaders));

    const Guess white = white_(now, after_other, ~precedes(now.white, next.white));
    const uint64_t letter_starts = letter & ~after_letter & ~white_.after_blank & ~after_leader;
    return Guess{letter_starts | other_starts, 0} | white | numbers_(now);
  }

  // Of the last block.
  uint64_t after_other = 0, after_letter = 0, other_starts = 0;

 private:
  Trail other_, letter_, space_;
  uint64_t leaders_ = 0;
  WhiteSpaceRule white_;
  NumberRule<kMostDigits> numbers_;
};

class Gpt2Rules {
 public:
  static size_t word_end(std::string_view text, size_t begin) { return gpt2_word_end(text, begin); }

  Guess operator()(const ClassMasks& now, const ClassMasks& next) {
    const uint64_t after_white = white_(now.white);
    const uint64_t changes = (now.letter() ^ letter_(now.letter())) |
                             (now.number ^ number_(now.number)) | (now.white ^ after_white);
    const uint64_t starts = changes & ~space_(now.space);
    return Guess{starts, now.letter() & apostrophe_(now.apostrophe)} |
           last_of_white_space(now, after_white, ~precedes(now.white, next.white));
  }

 private:
  Trail letter_, number_, white_, space_, apostrophe_;
};

template <int kMostDigits>
class Cl100kRules {
 public:
  static size_t word_end(std::string_view text, size_t begin) {
    return cl100k_word_end(text, begin, kMostDigits);
  }

  Guess operator()(const ClassMasks& now, const ClassMasks& next) {
    const Guess guess = common_(now, next, now.letter());
    return guess | Guess{0, now.letter() & apostrophe_(now.apostrophe & common_.other_starts)};
  }

 private:
  LeadingCharacterRules<kMostDigits> common_;
  Trail apostrophe_;
};

template <int kMostDigits, bool kContractions>
class O200kRules {
 public:
  static size_t word_end(std::string_view text, size_t begin) {
    return o200k_word_end(text, begin, kMostDigits, kContractions);
  }

  Guess operator()(const ClassMasks& now, const ClassMasks& next) {
    Guess guess = common_(now, next, now.letter() | now.mark);
    const uint64_t capitals = now.upper & ~now.lower & ~now.continuation;
    guess.starts |= capitals & small_(now.lower & ~now.upper);
    guess.doubts |= capitals & caseless_((now.upper & now.lower) | now.mark);
    // A mark may go on a run of punctuation, and so may a slash after its newlines.
    guess.doubts |= (now.mark & common_.after_other) | (now.slash & newline_(now.newline));
    if (kContractions) guess.doubts |= now.apostrophe & common_.after_letter;
    return guess;
  }

 private:
  LeadingCharacterRules<kMostDigits> common_;
  Trail small_, caseless_, newline_;
};

class DeepSeekRules {
 public:
  static size_t word_end(std::string_view text, size_t begin) {
    return deepseek_word_end(text, begin);
  }

  Guess operator()(const ClassMasks& now, const ClassMasks& next) {
    const uint64_t alphabetic = now.letter() | now.mark;
    const uint64_t walls = now.han ^ han_(now.han);
    const uint64_t after_symbol = symbol_(now.symbol);
    const uint64_t symbol_starts = now.symbol & (walls | ~(after_symbol | space_(now.space)));
    const Guess white =
        white_(now, after_symbol,
               ~precedes(now.white | now.number | now.han, next.white | next.number | next.han));

    // An ASCII symbol leads ASCII letters, and only those. The sum carries to their end.
    const uint64_t ascii = now.letter() & ~now.wide;
    const uint64_t led = ascii & leader_(symbol_starts & ~now.wide);
    uint64_t ends = 0;
    carry_ = __builtin_add_overflow(ascii, led | (carry_ ? 1 : 0), &ends);
    const uint64_t letter_starts =
        alphabetic & (~(alphabetic_(alphabetic) | white_.after_blank | led) | (ends & ~ascii));

    const uint64_t unusual =
        ~(alphabetic | now.symbol | now.number | now.white) | (now.han & ~now.letter());
    return Guess{walls | symbol_starts | letter_starts, unusual & ~now.continuation} | white |
           numbers_(now);
  }

 private:
  Trail han_, symbol_, space_, leader_, alphabetic_;
  bool carry_ = false;
  WhiteSpaceRule white_;
  NumberRule<3> numbers_;
};

}  // namespace hotops::tokenizer
