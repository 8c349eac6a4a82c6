// A hash table from words to their ids. One holds the words that are a single token, and another is
// the word cache.
//
// A slot has 32 bits of the word's hash above the place of its entry. An entry is a run of 32-bit
// cells: the word's length, its bytes, and an id list, which is a count and then the ids.
#pragma once

#include <string_view>

#include "core/tokenizer/gpu/steps/primitives.h"

namespace hotops::tokenizer::gpu {

struct WordKey {
  const char* bytes;
  uint32_t length;

  HOTOPS_HOST_DEVICE uint32_t cells() const { return (length + 3) / 4; }

  // Four bytes, padded with zeros.
  HOTOPS_HOST_DEVICE uint32_t cell(uint32_t index) const {
    uint32_t four = 0;
    for (uint32_t i = 0; i < 4; ++i) {
      if (4 * index + i < length)
        four |= uint32_t{static_cast<uint8_t>(bytes[4 * index + i])} << 8 * i;
    }
    return four;
  }

  HOTOPS_HOST_DEVICE uint64_t hash() const {
    uint64_t hash = length * 0xD6E8FEB86659FD93;
    for (uint32_t i = 0; i < cells(); ++i) {
      hash = (hash ^ cell(i)) * 0x9E3779B97F4A7C15;
      hash ^= hash >> 32;
    }
    return hash;
  }

  HOTOPS_HOST_DEVICE bool equals(WordKey other) const {
    if (length != other.length) return false;
    for (uint32_t i = 0; i < cells(); ++i) {
      if (cell(i) != other.cell(i)) return false;
    }
    return true;
  }

  // Where the id list starts in the word's entry.
  HOTOPS_HOST_DEVICE uint32_t list_offset() const { return 1 + cells(); }

  HOTOPS_HOST_DEVICE bool is_key_of(const uint32_t* entry) const {
    if (entry[0] != length) return false;
    for (uint32_t i = 0; i < cells(); ++i) {
      if (entry[1 + i] != cell(i)) return false;
    }
    return true;
  }

  HOTOPS_HOST_DEVICE void write_entry(const uint32_t* list, uint32_t* entry) const {
    entry[0] = length;
    for (uint32_t i = 0; i < cells(); ++i) entry[1 + i] = cell(i);
    const uint32_t count = list[0];
    for (uint32_t i = 0; i <= count; ++i) entry[list_offset() + i] = list[i];
  }
};

struct WordTable {
  Atomic64* slots = nullptr;  // 0 is an empty slot.
  uint32_t slot_count = 0;    // A power of two.
  uint32_t* cells = nullptr;
  uint32_t cell_count = 0;

  HOTOPS_HOST_DEVICE uint32_t index_of(uint64_t hash, uint32_t probe) const {
    return (static_cast<uint32_t>(hash) + probe) & (slot_count - 1);
  }

  // Never 0. `hash` may also be a slot, whose place is then replaced.
  HOTOPS_HOST_DEVICE static Atomic64 slot_for(uint64_t hash, uint32_t place) {
    return (hash >> 32 | 1) << 32 | place;
  }
  HOTOPS_HOST_DEVICE static uint32_t place_in(Atomic64 slot) { return static_cast<uint32_t>(slot); }
  HOTOPS_HOST_DEVICE static bool may_hold(Atomic64 slot, uint64_t hash) {
    return slot == slot_for(hash, place_in(slot));
  }

  // The word's id list, or null. Only for a table that has an empty slot and doesn't change.
  HOTOPS_HOST_DEVICE const uint32_t* find(WordKey word, uint64_t hash) const {
    for (uint32_t probe = 0;; ++probe) {
      const Atomic64 slot = slots[index_of(hash, probe)];
      if (slot == 0) return nullptr;
      if (may_hold(slot, hash) && word.is_key_of(cells + place_in(slot))) {
        return cells + place_in(slot) + word.list_offset();
      }
    }
  }
};

}  // namespace hotops::tokenizer::gpu
