#pragma once

#include <string_view>

#include "core/tokenizer/gpu/steps/primitives.h"

namespace hotops::tokenizer::gpu {

// A text with a longer word goes to the CPU. Merging packs a position in a word into 10 bits.
inline constexpr int64_t kMaxWordBytes = 1024;
// The most bytes that one thread walks through. It keeps a long run of one character linear.
inline constexpr int64_t kMaxSerialBytes = 4096;

inline constexpr Atomic64 kNoText = ~Atomic64{0};

// What the steps tell the host about a batch.
struct BatchReport {
  Atomic64 bad_offsets = 0;
  Atomic64 first_bad_text = kNoText;
  Atomic64 cpu_texts = 0;
  Atomic64 longest_row = 0;
};

// The texts of one call, end to end. Positions count from the first text's first byte.
struct Batch {
  const char* bytes;
  int64_t size;
  const int64_t* offsets;  // The caller's: texts + 1 of them, of which the first is `origin`.
  int64_t origin;
  int64_t texts;
  BatchReport* report;
  uint32_t* needs_cpu;  // A flag for each text.
  int64_t* cpu_texts;   // The flagged texts, in any order.

  HOTOPS_HOST_DEVICE std::string_view view(int64_t begin, int64_t end) const {
    return {bytes + begin, static_cast<size_t>(end - begin)};
  }

  HOTOPS_HOST_DEVICE int64_t start_of(int64_t text) const { return offsets[text] - origin; }

  HOTOPS_HOST_DEVICE int64_t text_at(int64_t position) const {
    return count_below(offsets, texts, origin + position + 1) - 1;
  }

  // The later steps still run on that text, and must stay in bounds, but their ids are not used.
  HOTOPS_HOST_DEVICE void leave_to_cpu(int64_t position) const {
    const int64_t text = text_at(position);
    if (atomic_or(&needs_cpu[text], 1) == 0) cpu_texts[atomic_add(&report->cpu_texts, 1)] = text;
  }
};

}  // namespace hotops::tokenizer::gpu
