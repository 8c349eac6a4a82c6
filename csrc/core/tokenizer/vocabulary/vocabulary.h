#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/common/function_ref.h"
#include "core/common/huge_pages.h"

namespace hotops::tokenizer {

using TokenId = int32_t;
inline constexpr TokenId kNoToken = -1;

// A two-way map between ids and tokens as tokenizer.json writes them. Ids may have gaps.
class Vocabulary {
 public:
  // Overrides any earlier token for this id, and any earlier id for this token.
  void add(std::string_view token, TokenId id);

  // The highest id plus one.
  TokenId size() const { return static_cast<TokenId>(records_by_id_.size()); }
  std::optional<TokenId> id_of(std::string_view token) const;
  // Batched id_of, with prefetching. Writes kNoToken for unknown tokens.
  void ids_of(std::span<const std::string_view> tokens, TokenId* ids) const;
  std::optional<std::string_view> token_of(int64_t id) const;

  // Visits each distinct token, in no particular order.
  void for_each(FunctionRef<void(std::string_view token, TokenId id)> visit) const;

 private:
  // Stored in the arena just before the token's bytes.
  struct Header {
    TokenId id;
    uint32_t length;
  };

  struct Slot {
    uint32_t hash;
    uint32_t record;  // Arena offset of the token's bytes. 0 marks an empty slot.
  };

  Header header(uint32_t record) const;
  std::string_view token_at(uint32_t record) const;
  size_t find(std::string_view token, uint32_t hash) const;
  void grow();

  using Slots = std::vector<Slot, HugePageAllocator<Slot>>;

  std::string arena_;
  std::vector<uint32_t> records_by_id_;
  Slots slots_ = Slots(16);
  size_t count_ = 0;
};

}  // namespace hotops::tokenizer
