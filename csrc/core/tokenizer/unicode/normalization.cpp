#include "core/tokenizer/unicode/normalization.h"

#include <utf8proc.h>

#include <algorithm>
#include <bitset>
#include <span>
#include <unordered_map>

#include "core/tokenizer/unicode/format2.h"
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {
namespace {

struct Range {
  char32_t first;
  char32_t last;
};

#include "core/tokenizer/unicode/normalization_tables.inc"

// Above the first two planes, text is too rare to be worth a table.
constexpr char32_t kFlatCodes = 0x20000;

class FlatSet {
 public:
  explicit FlatSet(std::span<const Range> ranges) : ranges_(ranges) {
    for (const auto [first, last] : ranges) {
      for (char32_t code = first; code <= last && code < kFlatCodes; ++code) flat_[code] = true;
    }
  }

  bool contains(char32_t code) const {
    if (code < kFlatCodes) return flat_[code];
    const auto range = std::ranges::lower_bound(ranges_, code, {}, &Range::last);
    return range != ranges_.end() && range->first <= code;
  }

 private:
  std::span<const Range> ranges_;
  std::bitset<kFlatCodes> flat_;
};

template <const auto& kRanges>
bool is_in(char32_t code) {
  static const FlatSet set(kRanges);
  return set.contains(code);
}

// Hangul syllables are numbered by their leading consonant, vowel and optional trailing consonant.
constexpr char32_t kFirstSyllable = 0xAC00, kFirstLead = 0x1100, kFirstVowel = 0x1161;
constexpr char32_t kNoTrail = 0x11A7;
constexpr char32_t kLeads = 19, kVowels = 21, kTrails = 28;

bool is_syllable(char32_t code) { return code - kFirstSyllable < kLeads * kVowels * kTrails; }
bool is_open_syllable(char32_t code) {
  return is_syllable(code) && (code - kFirstSyllable) % kTrails == 0;
}
bool is_vowel(char32_t code) { return code - kFirstVowel < kVowels; }
bool is_trail(char32_t code) { return code > kNoTrail && code < kNoTrail + kTrails; }

struct Compositions {
  static uint64_t key(char32_t first, char32_t second) { return uint64_t{first} << 32 | second; }

  // Add shorter decompositions first: all parts but the last themselves compose to one character.
  explicit Compositions(Format format) {
    constexpr size_t kMaxParts = 4;
    for (size_t parts = 2; parts <= kMaxParts; ++parts) {
      for (const auto [first, last] : kCanonical) {
        if (is_syllable(first)) continue;
        for (char32_t code = first; code <= last; ++code) {
          if (is_in<kNeverComposed>(code)) continue;
          const Decomposition decomposition(code, false, format);
          if (decomposition.codes().size() == parts) add(decomposition.codes(), code);
        }
      }
      for (const auto& [code, text] : format2::new_composites()) {
        if (format == Format::kVersion2 && text.size() == parts) add(text, code);
      }
    }
  }

  void add(std::u32string_view parts, char32_t composite) {
    char32_t first = parts[0];
    for (char32_t part : parts.substr(1, parts.size() - 2)) first = pairs.at(key(first, part));
    pairs[key(first, parts.back())] = composite;
    seconds.set(parts.back());
  }

  std::unordered_map<uint64_t, char32_t> pairs;
  std::bitset<kFlatCodes> seconds;
};

const Compositions& compositions(Format format) {
  if (format == Format::kVersion2) {
    static const Compositions newer(format);
    return newer;
  }
  static const Compositions all(format);
  return all;
}

constexpr char32_t kZeroWidthJoiner = 0x200D;

char32_t read_backward(std::string_view text, size_t& position) {
  position = character_start(text, position - 1);
  return character_at(text, position);
}

bool is_extender(char32_t code) { return is_in<kAttached>(code) && !is_in<kSpacing>(code); }

bool continues_syllable(char32_t before, char32_t after) {
  if (is_in<kLeadingJamo>(before)) {
    return is_in<kLeadingJamo>(after) || is_in<kVowelJamo>(after) || is_syllable(after);
  }
  if (is_in<kVowelJamo>(before) || is_open_syllable(before)) {
    return is_in<kVowelJamo>(after) || is_in<kTrailingJamo>(after);
  }
  return (is_in<kTrailingJamo>(before) || is_syllable(before)) && is_in<kTrailingJamo>(after);
}

bool follows_pictograph(std::string_view text, size_t position) {
  while (position > 0) {
    const char32_t code = read_backward(text, position);
    if (!is_extender(code)) return is_in<kPictographs>(code);
  }
  return false;
}

bool follows_linked_consonant(std::string_view text, size_t position) {
  bool is_linked = false;
  while (position > 0) {
    const char32_t code = read_backward(text, position);
    if (code == kZeroWidthJoiner) continue;
    if (!is_extender(code) || is_in<kConjunctBreakers>(code)) {
      return is_linked && is_in<kConsonants>(code);
    }
    is_linked |= is_in<kLinkers>(code);
  }
  return false;
}

}  // namespace

uint8_t combining_class(char32_t code, Format format) {
  if (!is_in<kCombining>(code)) {
    return format == Format::kVersion2 ? format2::new_combining_class(code) : 0;
  }
  return utf8proc_get_property(static_cast<utf8proc_int32_t>(code))->combining_class;
}

Decomposition::Decomposition(char32_t code, bool compatibly, Format format) {
  codes_[0] = code;
  if (format == Format::kVersion2) {
    if (const auto text = format2::new_decomposition(code, compatibly); !text.empty()) {
      size_ = text.copy(codes_.data(), kLongest);
      return;
    }
  }
  if (!is_in<kCanonical>(code) && !(compatibly && is_in<kCompatible>(code))) return;
  std::array<utf8proc_int32_t, kLongest> parts;
  const auto options = UTF8PROC_DECOMPOSE | (compatibly ? UTF8PROC_COMPAT : 0);
  size_ = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts.data(), parts.size(),
                                  static_cast<utf8proc_option_t>(options), nullptr);
  std::copy_n(parts.begin(), size_, codes_.begin());
}

char32_t compose(char32_t first, char32_t second, Format format) {
  if (!composes_backward(second, format)) return 0;
  if (first - kFirstLead < kLeads && is_vowel(second)) {
    return kFirstSyllable + ((first - kFirstLead) * kVowels + second - kFirstVowel) * kTrails;
  }
  if (is_open_syllable(first) && is_trail(second)) return first + second - kNoTrail;
  const auto& pairs = compositions(format).pairs;
  const auto pair = pairs.find(Compositions::key(first, second));
  return pair == pairs.end() ? 0 : pair->second;
}

bool composes_backward(char32_t code, Format format) {
  return is_vowel(code) || is_trail(code) ||
         (code < kFlatCodes && compositions(format).seconds[code]);
}

bool is_bert_control(char32_t code) { return is_in<kBertControls>(code); }
bool is_bert_ideograph(char32_t code) { return is_in<kBertIdeographs>(code); }
bool is_bert_accent(char32_t code) { return is_in<kBertAccents>(code); }

bool attaches_backward(char32_t code) { return is_in<kAttached>(code); }
bool attaches_forward(char32_t code) { return is_in<kPrefixes>(code); }

// The rules of Unicode's annex 29, in its order.
bool is_grapheme_boundary(std::string_view text, size_t position) {
  size_t start = position;
  size_t end = position;
  const char32_t before = read_backward(text, start);
  const char32_t after = read_utf8(text, end);
  if (before == '\r' && after == '\n') return false;
  if (is_in<kBreakers>(before) || is_in<kBreakers>(after)) return true;
  if (continues_syllable(before, after)) return false;
  if (attaches_backward(after) || attaches_forward(before)) return false;
  if (is_in<kConsonants>(after)) return !follows_linked_consonant(text, position);
  return !(before == kZeroWidthJoiner && is_in<kPictographs>(after) &&
           follows_pictograph(text, start));
}

}  // namespace hotops::tokenizer
