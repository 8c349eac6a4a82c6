#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace hotops::tokenizer {

// Counts each distinct word, in a flat hash table whose words are stored in one string. It is
// aligned to avoid false sharing between the tables of different threads.
class alignas(64) WordCounts {
 public:
  // `word` is not empty.
  void add(std::string_view word, int64_t count);
  void add(const WordCounts& other);

  // The distinct words' lengths, summed.
  size_t bytes() const { return bytes_.size(); }

  // Calls visit(word, count), in no particular order.
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (const Slot& slot : slots_) {
      if (slot.length > 0) visit(word_in(slot), slot.count);
    }
  }

 private:
  struct Slot {
    uint64_t hash;
    int64_t count;
    size_t offset;
    size_t length;  // 0 in a free slot
  };

  std::string_view word_in(const Slot& slot) const { return {&bytes_[slot.offset], slot.length}; }
  Slot& slot_for(std::string_view word, uint64_t hash);
  void reserve(size_t words);

  std::vector<Slot> slots_;
  std::string bytes_;
  size_t words_ = 0;
};

}  // namespace hotops::tokenizer
