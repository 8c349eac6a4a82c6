// The known regexes as bit operations on 64 bytes at a time. Whether a word starts at a character
// usually depends only on its neighbours. Where it may not, a rule sets a bit in `uncertain`, at or
// before its first wrong bit, and patterns.cpp rescans from there.
#pragma once

#include <utility>

#include "core/tokenizer/splitters/class_masks.h"
#include "core/tokenizer/splitters/word_rule.h"

namespace hotops::tokenizer {

struct Guess {
  uint64_t starts;
  uint64_t uncertain;

  Guess operator|(Guess other) const {
    return {starts | other.starts, uncertain | other.uncertain};
  }
};

// Shifts a mask forward by one byte, carrying the last bit from one block into the next.
class ShiftWithCarry {
 public:
  // The bytes that come right after one in `mask`.
  uint64_t operator()(uint64_t mask) { return follows(mask, std::exchange(before_, mask)); }

 private:
  uint64_t before_ = 0;
};

// The last character of a run of white space starts a word if its bit is set in `may_follow`.
inline Guess last_of_white_space(const ClassMasks& now, uint64_t after_white, uint64_t may_follow) {
  return {now.white & ~now.non_ascii & may_follow,
          now.white & now.non_ascii & ~now.continuation & after_white};
}

// \s*[\r\n]+|\s+(?!\S)|\s+, except that newlines after punctuation belong to the punctuation.
class WhiteSpaceRule {
 public:
  Guess operator()(const ClassMasks& now, uint64_t after_punctuation, uint64_t may_follow) {
    const uint64_t after_white = white_(now.white);
    const uint64_t after_newline = newline_(now.newline);
    const uint64_t blank = now.white & ~now.newline;
    after_blank = after_white & ~after_newline;
    Guess guess = last_of_white_space(now, after_white, may_follow & ~now.newline);
    guess.starts |= now.white & ~after_white & ~(now.newline & after_punctuation);

    // An indent starts a word unless another newline follows it. The addition carries a bit to the
    // end of each indent.
    const uint64_t indents = blank & after_newline;
    const uint64_t ends = blank + indents;
    guess.starts |= indents;
    if ((ends & now.newline) != 0) guess.uncertain |= indents;
    if (ends < blank) guess.uncertain |= std::bit_floor(indents);
    return guess;
  }

  // The bytes of the latest block that follow white space other than a newline.
  uint64_t after_blank = 0;

 private:
  ShiftWithCarry white_, newline_;
};

template <int kMaxDigits>
class NumberRule {
 public:
  Guess operator()(const ClassMasks& now) {
    const uint64_t firsts = now.number & ~now.continuation;
    if (kMaxDigits == 1) return {firsts, 0};
    const uint64_t before = std::exchange(before_, now.number);
    const uint64_t later = firsts & follows(now.number, before);
    return {firsts ^ later,
            later & follows(now.number, before, 2) & follows(now.number, before, 3)};
  }

 private:
  uint64_t before_ = 0;
};

// What cl100k and o200k share: letters with an optional one-character prefix, digits, punctuation
// with an optional space before it, and white space.
template <int kMaxDigits>
class TiktokenRules {
 public:
  Guess operator()(const ClassMasks& now, const ClassMasks& next, uint64_t letter) {
    const uint64_t other = ~(letter | now.number | now.white);
    after_other = other_(other);
    after_letter = letter_(letter);
    other_starts = other & ~after_other & ~space_(now.space);
    uint64_t prefixes = other_starts;
    for (int byte = 0; byte < 3; ++byte)
      prefixes |= follows(prefixes, prefixes_) & now.continuation;
    const uint64_t after_prefix = follows(prefixes, std::exchange(prefixes_, prefixes));

    const Guess white = white_(now, after_other, ~precedes(now.white, next.white));
    const uint64_t letter_starts = letter & ~after_letter & ~white_.after_blank & ~after_prefix;
    return Guess{letter_starts | other_starts, 0} | white | numbers_(now);
  }

  // Masks of the latest block.
  uint64_t after_other = 0, after_letter = 0, other_starts = 0;

 private:
  ShiftWithCarry other_, letter_, space_;
  uint64_t prefixes_ = 0;
  WhiteSpaceRule white_;
  NumberRule<kMaxDigits> numbers_;
};

class Gpt2Rules {
 public:
  static constexpr WordRule kRule{WordRule::Family::kGpt2};

  Guess operator()(const ClassMasks& now, const ClassMasks& next) {
    const uint64_t after_white = white_(now.white);
    const uint64_t changes = (now.letter() ^ letter_(now.letter())) |
                             (now.number ^ number_(now.number)) | (now.white ^ after_white);
    const uint64_t starts = changes & ~space_(now.space);
    return Guess{starts, now.letter() & apostrophe_(now.apostrophe)} |
           last_of_white_space(now, after_white, ~precedes(now.white, next.white));
  }

 private:
  ShiftWithCarry letter_, number_, white_, space_, apostrophe_;
};

template <int kMaxDigits>
class Cl100kRules {
 public:
  static constexpr WordRule kRule{WordRule::Family::kCl100k, kMaxDigits};

  Guess operator()(const ClassMasks& now, const ClassMasks& next) {
    const Guess guess = common_(now, next, now.letter());
    return guess | Guess{0, now.letter() & apostrophe_(now.apostrophe & common_.other_starts)};
  }

 private:
  TiktokenRules<kMaxDigits> common_;
  ShiftWithCarry apostrophe_;
};

template <int kMaxDigits, bool kContractions>
class O200kRules {
 public:
  static constexpr WordRule kRule{WordRule::Family::kO200k, kMaxDigits, kContractions};

  Guess operator()(const ClassMasks& now, const ClassMasks& next) {
    Guess guess = common_(now, next, now.letter() | now.mark);
    const uint64_t capitals = now.upper & ~now.lower & ~now.continuation;
    guess.starts |= capitals & small_(now.lower & ~now.upper);
    guess.uncertain |= capitals & caseless_((now.upper & now.lower) | now.mark);
    // A combining mark can continue a run of punctuation, and so can a slash after its newlines.
    guess.uncertain |= (now.mark & common_.after_other) | (now.slash & newline_(now.newline));
    if (kContractions) guess.uncertain |= now.apostrophe & common_.after_letter;
    return guess;
  }

 private:
  TiktokenRules<kMaxDigits> common_;
  ShiftWithCarry small_, caseless_, newline_;
};

class DeepSeekRules {
 public:
  static constexpr WordRule kRule{WordRule::Family::kDeepSeek};

  Guess operator()(const ClassMasks& now, const ClassMasks& next) {
    const uint64_t alphabetic = now.letter() | now.mark;
    const uint64_t barriers = now.han ^ han_(now.han);
    const uint64_t after_symbol = symbol_(now.symbol);
    const uint64_t symbol_starts = now.symbol & (barriers | ~(after_symbol | space_(now.space)));
    const Guess white =
        white_(now, after_symbol,
               ~precedes(now.white | now.number | now.han, next.white | next.number | next.han));

    // An ASCII symbol can only prefix ASCII letters. The addition carries a bit to their end.
    const uint64_t ascii = now.letter() & ~now.non_ascii;
    const uint64_t prefixed = ascii & prefix_(symbol_starts & ~now.non_ascii);
    uint64_t ends = 0;
    carry_ = __builtin_add_overflow(ascii, prefixed | (carry_ ? 1 : 0), &ends);
    const uint64_t letter_starts =
        alphabetic & (~(alphabetic_(alphabetic) | white_.after_blank | prefixed) | (ends & ~ascii));

    const uint64_t unusual =
        ~(alphabetic | now.symbol | now.number | now.white) | (now.han & ~now.letter());
    return Guess{barriers | symbol_starts | letter_starts, unusual & ~now.continuation} | white |
           numbers_(now);
  }

 private:
  ShiftWithCarry han_, symbol_, space_, prefix_, alphabetic_;
  bool carry_ = false;
  WhiteSpaceRule white_;
  NumberRule<3> numbers_;
};

}  // namespace hotops::tokenizer
