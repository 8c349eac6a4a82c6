// The step that runs BPE on the words that missed, and adds them to the cache.
#pragma once

#include "core/tokenizer/gpu/steps/slab.h"
#include "core/tokenizer/models/merge_ranks.h"

namespace hotops::tokenizer::gpu {

struct MergeTables {
  const TokenId* byte_ids = nullptr;
  MergeRanks::View rank_of;
  const TokenId* merged_by_rank = nullptr;
};

// One item for each miss. Unlike the other steps, it gives an item `shape.lanes` threads and a
// workspace. All of them search for the next merge, and the first applies it.
//
// `Lanes` has the thread's `index`, their `count`, `sync()`, and `min()` over the threads.
struct MergeWords {
  // A candidate packs a pair's rank above its position, so the minimum is the next merge.
  static constexpr int kPositionBits = 32 - MergeRanks::kRankBits;
  static constexpr uint32_t kNoCandidate = MergeRanks::kNoMerge << kPositionBits;
  static_assert(kMaxWordBytes <= 1 << kPositionBits);

  MergeTables tables;
  MergeShape shape;
  SlabWords words;
  const Miss* misses;
  WordTable cache;
  CacheUse* use;

  HOTOPS_HOST_DEVICE uint32_t workspace_cells() const { return 2 * shape.max_bytes; }

  template <class Lanes>
  HOTOPS_HOST_DEVICE void operator()(int64_t item, Lanes lanes, uint32_t* workspace) const {
    const Miss miss = misses[item];
    const WordKey word = words[miss.word];
    // A token's length and id stand at its first and last byte, so both neighbours can be found.
    uint32_t* tokens = workspace;
    uint32_t* candidates = workspace + shape.max_bytes;
    for (uint32_t i = lanes.index; i < word.length; i += lanes.count) {
      const TokenId id = byte_id(word, i);
      tokens[i] = token(id, 1);
      candidates[i] = candidate(id, byte_id(word, i + 1), i);
    }
    while (true) {
      lanes.sync();
      uint32_t best = kNoCandidate;
      for (uint32_t i = lanes.index; i < word.length; i += lanes.count) {
        best = std::min(best, candidates[i]);
      }
      best = lanes.min(best);
      if (best == kNoCandidate) break;
      lanes.sync();
      if (lanes.index == 0) apply(best, word.length, tokens, candidates);
    }
    if (lanes.index != 0) return;

    uint32_t* list = words.merged + words.list_place(miss.word);
    uint32_t count = 0;
    for (uint32_t at = 0; at < word.length; at += length_of(tokens[at])) {
      list[++count] = id_of(tokens[at]);
    }
    list[0] = count;
    if (miss.slot != Miss::kNoSlot) remember(word, list, cache.slots[miss.slot]);
  }

  HOTOPS_HOST_DEVICE void apply(uint32_t best, uint32_t length, uint32_t* tokens,
                                uint32_t* candidates) const {
    const uint32_t at = best % (1 << kPositionBits);
    const uint32_t absorbed = at + length_of(tokens[at]);
    const uint32_t end = absorbed + length_of(tokens[absorbed]);
    const TokenId merged = tables.merged_by_rank[best >> kPositionBits];
    const uint32_t before = at > 0 ? tokens[at - 1] : token(MergeRanks::kNeverMerges, 0);
    const uint32_t after = end < length ? tokens[end] : token(MergeRanks::kNeverMerges, 0);
    // Both lookups come before the stores, so that their loads overlap.
    const uint32_t previous = at - length_of(before);
    const uint32_t on_left = candidate(id_of(before), merged, previous);
    const uint32_t on_right = candidate(merged, id_of(after), at);
    tokens[at] = tokens[end - 1] = token(merged, end - at);
    candidates[absorbed] = kNoCandidate;
    candidates[previous] = on_left;
    candidates[at] = on_right;
  }

  // If the entry doesn't fit, the claim stays, and the host empties the cache before the next slab.
  HOTOPS_HOST_DEVICE void remember(WordKey word, const uint32_t* list, Atomic64& slot) const {
    const uint32_t size = word.list_offset() + 1 + list[0];
    const Atomic64 place = atomic_add(&use->cells, size);
    if (place + size > cache.cell_count) return;
    word.write_entry(list, cache.cells + place);
    slot = WordTable::slot_for(slot, place);
    atomic_add(&use->entries, 1);
  }

  HOTOPS_HOST_DEVICE TokenId byte_id(WordKey word, uint32_t at) const {
    if (at == word.length) return MergeRanks::kNeverMerges;
    return tables.byte_ids[static_cast<uint8_t>(word.bytes[at])];
  }

  HOTOPS_HOST_DEVICE uint32_t candidate(TokenId left, TokenId right, uint32_t at) const {
    return tables.rank_of(left, right) << kPositionBits | at;
  }

  HOTOPS_HOST_DEVICE static uint32_t token(TokenId id, uint32_t length) {
    return length << MergeRanks::kIdBits | id;
  }
  HOTOPS_HOST_DEVICE static TokenId id_of(uint32_t token) {
    return token & MergeRanks::kNeverMerges;
  }
  HOTOPS_HOST_DEVICE static uint32_t length_of(uint32_t token) {
    return token >> MergeRanks::kIdBits;
  }
};

}  // namespace hotops::tokenizer::gpu
