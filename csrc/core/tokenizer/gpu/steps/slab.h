// Words are encoded one slab of the batch at a time, which bounds the scratch memory and lets a
// slab's steps count in 32 bits. A word belongs to the slab in which it starts.
#pragma once

#include <array>

#include "core/tokenizer/gpu/steps/batch.h"
#include "core/tokenizer/gpu/steps/word_table.h"

namespace hotops::tokenizer::gpu {

// Misses are merged in groups of similar length, so that the words of a warp take similar times.
struct MergeShape {
  uint32_t max_bytes;
  int lanes;  // How many threads share a word.
};
inline constexpr int kMergeGroups = 4;

HOTOPS_HOST_DEVICE constexpr MergeShape merge_shape(int group) {
  if (group == 0) return {16, 1};
  if (group == 1) return {48, 2};
  if (group == 2) return {160, 8};
  return {kMaxWordBytes, 32};
}

struct CacheUse {
  Atomic64 entries = 0;
  Atomic64 cells = 0;  // Above the cache's count if an entry didn't fit.
};

// What the steps tell the host about a slab.
struct SlabReport {
  int64_t words = 0;
  int64_t first_text = 0;  // The offsets [first_text, end_text) point into the slab.
  int64_t end_text = 0;
  std::array<Atomic64, kMergeGroups> misses{};
  CacheUse cache;
  int64_t ids = 0;
};

struct Miss {
  static constexpr uint32_t kNoSlot = ~0U;

  uint32_t word;
  uint32_t slot;  // The cache slot that it has claimed.
};

struct SlabWords {
  const char* bytes;       // The slab's first.
  const uint32_t* starts;  // Of each word, and the end of the last.
  uint32_t count;
  uint32_t* merged;  // The id lists of the misses.

  HOTOPS_HOST_DEVICE WordKey operator[](uint32_t word) const {
    return {bytes + starts[word], starts[word + 1] - starts[word]};
  }

  // Each word has room in `merged` for a count, and for an id for each of its bytes.
  HOTOPS_HOST_DEVICE uint32_t list_place(uint32_t word) const { return starts[word] + word; }
};

struct Slab {
  Batch batch;
  int64_t first_block;
  int64_t blocks;
  Mask starts;
  uint32_t* words_before;  // For each block and for the end, once it has been summed.
  SlabReport* report;

  HOTOPS_HOST_DEVICE int64_t begin() const { return first_block * kMaskBits; }
  HOTOPS_HOST_DEVICE int64_t end() const { return (first_block + blocks) * kMaskBits; }
};

// One item for each block, and one for the end.
struct CountWords {
  Slab slab;

  HOTOPS_HOST_DEVICE void operator()(int64_t block) const {
    slab.words_before[block] =
        block < slab.blocks ? count_bits(slab.starts.blocks[slab.first_block + block]) : 0;
  }
};

// One item.
struct StartReport {
  Slab slab;
  CacheUse cache;

  HOTOPS_HOST_DEVICE void operator()(int64_t /*item*/) const {
    const Batch& batch = slab.batch;
    *slab.report = {
        .words = slab.words_before[slab.blocks],
        .first_text = count_below(batch.offsets, batch.texts + 1, batch.origin + slab.begin()),
        .end_text = count_below(batch.offsets, batch.texts + 1, batch.origin + slab.end()),
        .cache = cache};
  }
};

// One item for each block, and one for the end.
struct ListWords {
  Slab slab;
  uint32_t* starts;

  HOTOPS_HOST_DEVICE void operator()(int64_t block) const {
    uint32_t* out = starts + slab.words_before[block];
    if (block == slab.blocks) {
      // The last word may be cut here, but then it is still too long.
      const int64_t limit = std::min(slab.end() + kMaxWordBytes, slab.batch.size);
      *out = slab.starts.next(slab.end(), limit) - slab.begin();
      return;
    }
    for (uint32_t rest = slab.starts.blocks[slab.first_block + block]; rest != 0;
         rest &= rest - 1) {
      *out++ = block * kMaskBits + lowest_bit(rest);
    }
  }
};

}  // namespace hotops::tokenizer::gpu
