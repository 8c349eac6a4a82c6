#include "core/tokenizer/vocabulary/vocabulary.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstring>
#include <stdexcept>

namespace hotops::tokenizer {
namespace {

uint32_t hash_of(std::string_view token) {
  return static_cast<uint32_t>(XXH3_64bits(token.data(), token.size()));
}

}  // namespace

void Vocabulary::add(std::string_view token, TokenId id) {
  if (arena_.size() + token.size() > INT32_MAX) {
    throw std::invalid_argument("model.vocab: the limit is 2 GiB of tokens");
  }
  const Header header{id, static_cast<uint32_t>(token.size())};
  arena_.append(reinterpret_cast<const char*>(&header), sizeof(header));
  const auto record = static_cast<uint32_t>(arena_.size());
  arena_.append(token);

  if (id >= size()) records_by_id_.resize(id + 1);
  records_by_id_[id] = record;
  if (2 * count_ >= slots_.size()) grow();
  const uint32_t hash = hash_of(token);
  Slot& slot = slots_[find(token, hash)];
  count_ += slot.record == 0 ? 1 : 0;
  slot = {hash, record};
}

std::optional<TokenId> Vocabulary::id_of(std::string_view token) const {
  const uint32_t record = slots_[find(token, hash_of(token))].record;
  if (record == 0) return std::nullopt;
  return header(record).id;
}

void Vocabulary::ids_of(std::span<const std::string_view> tokens, TokenId* ids) const {
  const size_t mask = slots_.size() - 1;
  // Until the last pass, `ids` holds the hashes.
  for (size_t i = 0; i < tokens.size(); ++i) {
    ids[i] = static_cast<TokenId>(hash_of(tokens[i]));
    __builtin_prefetch(&slots_[static_cast<uint32_t>(ids[i]) & mask]);
  }
  for (size_t i = 0; i < tokens.size(); ++i) {
    const auto hash = static_cast<uint32_t>(ids[i]);
    const Slot& first = slots_[hash & mask];
    const Slot& second = slots_[(hash + 1) & mask];
    const uint32_t record =
        (first.hash == hash ? first.record : 0) | (second.hash == hash ? second.record : 0);
    __builtin_prefetch(arena_.data() + std::min<size_t>(record, arena_.size()));
  }
  for (size_t i = 0; i < tokens.size(); ++i) {
    const uint32_t record = slots_[find(tokens[i], ids[i])].record;
    ids[i] = record == 0 ? kNoToken : header(record).id;
  }
}

std::optional<std::string_view> Vocabulary::token_of(int64_t id) const {
  if (id < 0 || id >= size() || records_by_id_[id] == 0) return std::nullopt;
  return token_at(records_by_id_[id]);
}

void Vocabulary::for_each(FunctionRef<void(std::string_view, TokenId)> visit) const {
  constexpr size_t kAhead = 32;
  for (size_t i = 0; i < slots_.size(); ++i) {
    __builtin_prefetch(arena_.data() + slots_[(i + kAhead) & (slots_.size() - 1)].record);
    const uint32_t record = slots_[i].record;
    if (record != 0) visit(token_at(record), header(record).id);
  }
}

Vocabulary::Header Vocabulary::header(uint32_t record) const {
  Header header{};
  std::memcpy(&header, &arena_[record - sizeof(header)], sizeof(header));
  return header;
}

std::string_view Vocabulary::token_at(uint32_t record) const {
  return {arena_.data() + record, header(record).length};
}

size_t Vocabulary::find(std::string_view token, uint32_t hash) const {
  const size_t mask = slots_.size() - 1;
  for (size_t i = hash & mask;; i = (i + 1) & mask) {
    const Slot slot = slots_[i];
    if (slot.record == 0 || (slot.hash == hash && token_at(slot.record) == token)) return i;
  }
}

void Vocabulary::grow() {
  Slots old(2 * slots_.size());
  old.swap(slots_);
  for (const Slot& slot : old) {
    if (slot.record == 0) continue;
    size_t i = slot.hash;
    while (slots_[i & (slots_.size() - 1)].record != 0) ++i;
    slots_[i & (slots_.size() - 1)] = slot;
  }
}

}  // namespace hotops::tokenizer
