#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "core/tokenizer/buffer.h"
#include "core/tokenizer/vocabulary.h"

namespace hotops::tokenizer {

// The words that any thread has lately sent to the model. Without it, each thread of a call would
// pay for the same words again. It has no lock: a word that is being written merely reads as
// absent.
class SharedWords {
 public:
  explicit SharedWords(size_t budget_bytes);

  bool is_on() const { return !slots_.empty(); }

  // Each thread calls this first, so that they don't all wait for the same new page.
  void prepare_a_page() { pages_->prepare(slots_.size_bytes(), slots_.size_bytes()); }

  void prefetch(uint64_t hash) const { __builtin_prefetch(&slot_of(hash)); }

  // For an insertion to come.
  void prefetch_to_write(uint64_t hash) const;

  // Appends the word's ids, if it has them.
  bool find(std::string_view word, uint64_t hash, Buffer<TokenId>& ids) const;
  // Replaces another word. One that doesn't fit in a slot is left out.
  void insert(std::string_view word, uint64_t hash, std::span<const TokenId> ids);

 private:
  // The ids, and then the word's bytes.
  using Payload = std::array<uint64_t, 7>;

  // A cache line under a sequence lock.
  struct Slot {
    uint64_t header;
    Payload payload;
  };

  Slot& slot_of(uint64_t hash) const { return slots_[hash & (slots_.size() - 1)]; }

  std::unique_ptr<void, FreeMemory> memory_;
  std::span<Slot> slots_;
  std::optional<PagesAhead> pages_;
};

}  // namespace hotops::tokenizer
