// The portable splitter walks the pattern word by word. The AVX2 one finds all the starts in 64
// bytes at once, from masks of the bytes' classes: but for contractions, whether a word starts at
// a character depends only on its two neighbours.
#include "core/tokenizer/splitters/gpt2_splitter.h"

#include <utility>

#include "core/common/portability.h"
#include "core/tokenizer/splitters/class_masks.h"
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {
namespace {

// The length of the contraction that starts with the apostrophe at `position`, or 0.
size_t contraction_length(std::string_view text, size_t position) {
  const std::string_view rest = text.substr(position + 1);
  if (rest.empty()) return 0;
  if (rest[0] == 's' || rest[0] == 't' || rest[0] == 'm' || rest[0] == 'd') return 2;
  return rest.starts_with("re") || rest.starts_with("ve") || rest.starts_with("ll") ? 3 : 0;
}

size_t word_end(std::string_view text, size_t begin, CharClasses classes) {
  if (text[begin] == '\'') {
    if (const size_t length = contraction_length(text, begin)) return begin + length;
  }
  // A leading space joins whatever follows it.
  size_t last = text[begin] == ' ' && begin + 1 < text.size() ? begin + 1 : begin;
  size_t end = last;
  const CharClass run_class = classes[read_utf8(text, end)];
  while (end < text.size()) {
    size_t next = end;
    if (classes[read_utf8(text, next)] != run_class) {
      // White space leaves its last character to the next word, unless that is all of it.
      return run_class == CharClass::kSpace && last > begin ? last : end;
    }
    last = std::exchange(end, next);
  }
  return end;
}

void split_portably(std::string_view text, WordStarts starts, CharClasses classes) {
  for (size_t begin = 0; begin < text.size(); begin = word_end(text, begin, classes)) {
    mark(starts, begin);
  }
}

#ifdef __x86_64__
HOTOPS_AVX2 void split_with_avx2(std::string_view text, WordStarts starts, CharClasses classes) {
  ClassMasks before{};
  // What a contraction at the end of one block changes in the next.
  uint64_t carried_set = 1;
  uint64_t carried_clear = 0;
  for (size_t base = 0; base < text.size(); base += kBlockBytes) {
    const ClassMasks masks = classify_block(text, base, before, classes);
    const uint64_t class_changes = (masks.low ^ follows(masks.low, before.low)) |
                                   (masks.high ^ follows(masks.high, before.high));
    const uint64_t after_white_space = class_changes & follows(masks.white(), before.white());
    const uint64_t after_wide = after_white_space & follows(masks.wide, before.wide);
    const uint64_t after_narrow = after_white_space ^ after_wide;

    uint64_t found = (class_changes & ~follows(masks.space, before.space)) | after_narrow >> 1;
    found = (found | carried_set) & ~carried_clear;
    carried_set = carried_clear = 0;
    for (uint64_t rest = found & masks.apostrophe; rest != 0; rest &= rest - 1) {
      const size_t bit = std::countr_zero(rest);
      const size_t length = contraction_length(text, base + bit);
      if (length == 0) continue;
      found = (found & ~(uint64_t{2} << bit)) | uint64_t{1} << length << bit;
      carried_clear = bit == 63;
      if (bit + length >= 64) carried_set = uint64_t{1} << (bit + length - 64);
    }

    const size_t block = base / kBlockBytes;
    starts[block] = _bzhi_u64(found, std::min(text.size() - base, kBlockBytes));
    if (block > 0) starts[block - 1] |= after_narrow << 63;
    for (uint64_t rest = after_wide; rest != 0; rest &= rest - 1) {
      size_t position = base + std::countr_zero(rest) - 1;
      while (is_continuation(text[position])) --position;
      mark(starts, position);
    }
    before = masks;
  }
}
#endif

}  // namespace

void Gpt2Splitter::split(std::string_view segment, WordStarts starts) const {
#ifdef __x86_64__
  if (use_avx2()) return split_with_avx2(segment, starts, classes_);
#endif
  split_portably(segment, starts, classes_);
}

}  // namespace hotops::tokenizer
