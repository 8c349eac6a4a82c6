// The steps that look a slab's words up and, once the misses are merged, write their ids.
//
// No thread waits for another, and none reads an entry in the launch that writes it. A word that
// misses claims an empty cache slot with one atomic, which stores its own index. An equal word
// finds the claim, compares its bytes with the claimant's, and shares its result. So each distinct
// word of a slab is merged once, even with a cold cache. The merge step turns claims into entries.
#pragma once

#include "core/tokenizer/gpu/steps/added_tokens.h"
#include "core/tokenizer/gpu/steps/slab.h"

namespace hotops::tokenizer::gpu {

// Where a word's ids are.
struct WordResult {
  enum Kind : uint32_t { kNoIds, kOneId, kCachedList, kMergedList };
  static constexpr uint32_t kValues = 1 << 30;

  uint32_t bits;

  HOTOPS_HOST_DEVICE static WordResult of(Kind kind, uint32_t value) { return {value << 2 | kind}; }
  HOTOPS_HOST_DEVICE uint32_t kind() const { return bits & 3; }
  HOTOPS_HOST_DEVICE uint32_t value() const { return bits >> 2; }
};

// Raw tokens, and then normalized ones.
inline constexpr int kTokenSets = 2;

// One item for each word.
struct LookUpWords {
  // Marks a slot's place as the index of a word of this slab.
  static constexpr uint32_t kClaim = 1U << 31;
  static constexpr uint32_t kMaxProbes = 8;

  Slab slab;
  SlabWords words;
  Mask taken;
  std::array<TokenSet, kTokenSets> tokens;
  std::array<Mask, kTokenSets> token_starts;
  WordTable whole_words;
  WordTable cache;  // Without slots if caching is off.
  std::array<Miss*, kMergeGroups> misses;
  WordResult* results;

  HOTOPS_HOST_DEVICE void operator()(int64_t index) const { results[index] = look_up(index); }

  HOTOPS_HOST_DEVICE WordResult look_up(uint32_t index) const {
    const WordKey word = words[index];
    const int64_t position = slab.begin() + words.starts[index];
    if (word.length > kMaxWordBytes) {
      slab.batch.leave_to_cpu(position);
      return WordResult::of(WordResult::kNoIds, 0);
    }
    if (taken.has(position)) return added_token(word, position);
    const uint64_t hash = word.hash();
    const uint32_t* list = whole_words.find(word, hash);
    return list != nullptr ? WordResult::of(WordResult::kOneId, list[1])
                           : cached(index, word, hash);
  }

  HOTOPS_HOST_DEVICE WordResult added_token(WordKey word, int64_t position) const {
    for (int set = 0; set < kTokenSets; ++set) {
      if (token_starts[set].has(position)) {
        return WordResult::of(WordResult::kOneId, tokens[set].id_of({word.bytes, word.length}));
      }
    }
    return WordResult::of(WordResult::kNoIds, 0);
  }

  HOTOPS_HOST_DEVICE WordResult cached(uint32_t index, WordKey word, uint64_t hash) const {
    Miss miss{index, Miss::kNoSlot};
    for (uint32_t probe = 0; probe < kMaxProbes && cache.slots != nullptr; ++probe) {
      const uint32_t at = cache.index_of(hash, probe);
      // In this launch a slot only changes from empty, and then the atomic gives its true value.
      Atomic64 slot = load_maybe_stale(&cache.slots[at]);
      if (slot == 0)
        slot = set_if_zero(&cache.slots[at], WordTable::slot_for(hash, kClaim | index));
      if (slot == 0) {
        miss.slot = at;
        break;
      }
      if (!WordTable::may_hold(slot, hash)) continue;
      const uint32_t place = WordTable::place_in(slot) & ~kClaim;
      if ((slot & kClaim) != 0) {
        if (word.equals(words[place])) return merged(place);
      } else if (word.is_key_of(cache.cells + place)) {
        return WordResult::of(WordResult::kCachedList, place + word.list_offset());
      }
    }
    // With a constant address in each branch, a warp's atomics are combined into one.
    for (int group = 0; group < kMergeGroups; ++group) {
      if (word.length <= merge_shape(group).max_bytes) {
        misses[group][atomic_add(&slab.report->misses[group], 1)] = miss;
        break;
      }
    }
    return merged(index);
  }

  HOTOPS_HOST_DEVICE WordResult merged(uint32_t index) const {
    return WordResult::of(WordResult::kMergedList, words.list_place(index));
  }
};

struct SlabResults {
  const WordResult* results;
  uint32_t words;
  const uint32_t* cached;
  const uint32_t* merged;
  uint32_t* ids_before;  // For each word and for the end, once it has been summed.

  // Null unless the result is a list.
  HOTOPS_HOST_DEVICE const uint32_t* list_of(WordResult result) const {
    if (result.kind() < WordResult::kCachedList) return nullptr;
    return (result.kind() == WordResult::kCachedList ? cached : merged) + result.value();
  }
};

// One item for each word, and one for the end.
struct CountIds {
  SlabResults slab;

  HOTOPS_HOST_DEVICE void operator()(int64_t word) const {
    const WordResult result = word < slab.words ? slab.results[word] : WordResult{};
    const uint32_t* list = slab.list_of(result);
    slab.ids_before[word] = list != nullptr ? list[0] : result.kind() == WordResult::kOneId ? 1 : 0;
  }
};

// One item for each word.
struct WriteIds {
  SlabResults slab;
  uint32_t* ids;

  HOTOPS_HOST_DEVICE void operator()(int64_t word) const {
    const WordResult result = slab.results[word];
    uint32_t* out = ids + slab.ids_before[word];
    if (result.kind() == WordResult::kOneId) *out = result.value();
    if (const uint32_t* list = slab.list_of(result)) {
      const uint32_t count = list[0];
      for (uint32_t i = 0; i < count; ++i) out[i] = list[1 + i];
    }
  }
};

// One item for each offset that points into the slab, and one that reports the number of ids.
struct WriteIdOffsets {
  Slab slab;
  const uint32_t* ids_before;
  int64_t earlier_ids;  // Those of the slabs before this one.
  int64_t* id_offsets;

  HOTOPS_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t text = slab.report->first_text + item;
    if (text == slab.report->end_text) {
      slab.report->ids = ids_before[slab.report->words];
      return;
    }
    const int64_t position = slab.batch.start_of(text);
    const int64_t block = Mask::block_of(position);
    const uint32_t word = slab.words_before[block - slab.first_block] +
                          count_bits(slab.starts.blocks[block] & (Mask::bit_of(position) - 1));
    id_offsets[text] = earlier_ids + ids_before[word];
  }
};

}  // namespace hotops::tokenizer::gpu
