// The steps that check the text and find where its words start.
//
// An edge is a point that no word crosses: the start of a text, or either end of an added token. A
// cut is a point where the two adjacent characters alone show that a word ends. Each stretch
// between such points is split on its own with the CPU's scalar rules, and most are one or two
// words long.
#pragma once

#include "core/tokenizer/gpu/steps/batch.h"
#include "core/tokenizer/gpu/steps/character_traits.h"
#include "core/tokenizer/splitters/word_ends.h"

namespace hotops::tokenizer::gpu {

// One item for each offset.
struct MarkTexts {
  Batch batch;
  Mask edges;

  HOTOPS_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t offset = batch.offsets[index];
    if (offset < batch.origin || offset > batch.origin + batch.size ||
        (index > 0 && offset < batch.offsets[index - 1])) {
      atomic_add(&batch.report->bad_offsets, 1);
    } else {
      edges.set(offset - batch.origin);
    }
  }
};

// Validates UTF-8, leaves text that NFC may change to the CPU, and marks the cuts. One item for
// each block.
struct InspectText {
  Batch batch;
  CharClasses classes;
  const CharacterTraits* nfc_traits;  // Null without NFC.
  Mask edges;
  Mask cuts;

  HOTOPS_HOST_DEVICE void operator()(int64_t block) const {
    const int64_t begin = block * kMaskBits;
    const int64_t end = std::min(begin + kMaskBits, batch.size);
    // Start one character early, to learn its class and where it ends.
    int64_t at = begin > 0 ? begin - 1 : 0;
    while (at > 0 && at > begin - 4 && is_continuation(batch.bytes[at])) --at;

    CharClass class_before = kWhite;
    CharacterTraits traits_before;
    uint32_t found = 0;
    bool needs_nfc = false;
    while (at < end) {
      const std::string_view rest = batch.view(at, batch.size);
      const Utf8Sequence sequence = first_sequence(rest);
      const int64_t after = at + static_cast<int64_t>(sequence.length);
      if (!sequence.valid || edges.next(at + 1, after) < after) {
        // An earlier block reports what is wrong before this one.
        if (at >= begin) atomic_min(&batch.report->first_bad_text, batch.text_at(at));
        return;
      }
      const char32_t code = character_at(rest, 0);
      const CharClass now = classes[code];
      if (always_separate(class_before, now, rest[0])) found |= Mask::bit_of(at);
      class_before = now;
      if (nfc_traits != nullptr) {
        if (edges.has(at)) {
          traits_before = {};
          needs_nfc = false;
        }
        if (at >= begin && !needs_nfc && nfc_may_change(traits_before, nfc_traits[code])) {
          needs_nfc = true;
          batch.leave_to_cpu(at);
        }
        traits_before = nfc_traits[code];
      }
      at = after;
    }
    cuts.blocks[block] = found;
  }
};

// One item for each block. It splits the stretches that start there, to their ends.
struct SplitWords {
  Batch batch;
  WordRule rule;
  CharClasses classes;
  Mask edges;
  Mask cuts;
  Mask taken;  // The bytes that added tokens have taken.
  Mask starts;

  HOTOPS_HOST_DEVICE void operator()(int64_t block) const {
    const int64_t base = block * kMaskBits;
    const uint32_t inside = batch.size - base < kMaskBits ? Mask::bit_of(batch.size) - 1 : ~0U;
    const uint32_t own_edges = edges.blocks[block] & inside;
    const uint32_t stops = own_edges | cuts.blocks[block];
    const uint32_t stretches = stops & ~taken.blocks[block];
    uint32_t found = own_edges | stretches;
    for (uint32_t rest = stretches; rest != 0; rest &= rest - 1) {
      const int first = lowest_bit(rest);
      const int64_t begin = base + first;
      const uint32_t later = stops >> first >> 1;
      const int64_t end = later != 0 ? begin + 1 + lowest_bit(later) : next_stop(base + kMaskBits);
      // It then looks like one huge word, and the lookup leaves its text to the CPU.
      if (end - begin >= kMaxSerialBytes) break;

      const std::string_view stretch = batch.view(begin, end);
      for (size_t at = 0; (at = word_end(rule, classes, stretch, at)) < stretch.size();) {
        const int64_t start = begin + static_cast<int64_t>(at);
        if (Mask::block_of(start) == block) {
          found |= Mask::bit_of(start);
        } else {
          starts.set(start);
        }
      }
    }
    atomic_or(&starts.blocks[block], found);
  }

  HOTOPS_HOST_DEVICE int64_t next_stop(int64_t from) const {
    return edges.next(from, cuts.next(from, std::min(from + kMaxSerialBytes, batch.size)));
  }
};

}  // namespace hotops::tokenizer::gpu
