#include "core/tokenizer/trainer/word_counts.h"

#include <xxhash.h>

#include <bit>
#include <utility>

namespace hotops::tokenizer {

void WordCounts::add(std::string_view word, int64_t count) {
  reserve(words_ + 1);
  const uint64_t hash = XXH3_64bits(word.data(), word.size());
  Slot& slot = slot_for(word, hash);
  if (slot.length == 0) {
    const size_t offset = bytes_.size();
    bytes_ += word;
    slot = {hash, 0, offset, word.size()};
    ++words_;
  }
  slot.count += count;
}

void WordCounts::add(const WordCounts& other) {
  // Grow first: words arrive in hash order, and would form long probe chains in a table that is too
  // small.
  reserve(words_ + other.words_);
  other.for_each([&](std::string_view word, int64_t count) { add(word, count); });
}

WordCounts::Slot& WordCounts::slot_for(std::string_view word, uint64_t hash) {
  const size_t mask = slots_.size() - 1;
  for (size_t index = hash;; ++index) {
    Slot& slot = slots_[index & mask];
    if (slot.length == 0 || (slot.hash == hash && word_in(slot) == word)) return slot;
  }
}

void WordCounts::reserve(size_t words) {
  if (2 * words <= slots_.size()) return;
  const size_t size = std::bit_ceil(2 * words);
  for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(size))) {
    if (slot.length > 0) slot_for(word_in(slot), slot.hash) = slot;
  }
}

}  // namespace hotops::tokenizer
