#include "core/tokenizer/shared_words.h"

#include <atomic>
#include <bit>
#include <cstring>

namespace hotops::tokenizer {
namespace {

constexpr size_t kMostBytes = 4 * kHugePageBytes;

struct Header {
  uint32_t version;  // odd during a write
  uint16_t tag;      // spares most other words the comparison
  uint8_t length;
  uint8_t count;

  bool is_locked() const { return version % 2 != 0; }
};

uint16_t tag_of(uint64_t hash) { return hash >> 48; }

uint64_t read(uint64_t& shared) { return std::atomic_ref(shared).load(std::memory_order_acquire); }

void write(uint64_t& shared, uint64_t value) {
  std::atomic_ref(shared).store(value, std::memory_order_release);
}

}  // namespace

SharedWords::SharedWords(size_t budget_bytes) {
  const size_t bytes = std::bit_floor(std::min(budget_bytes, kMostBytes));
  if (bytes < sizeof(Slot)) return;
  const size_t alignment = bytes < kHugePageBytes ? sizeof(Slot) : kHugePageBytes;
  size_t room = bytes + alignment;
  // calloc leaves new pages untouched, so they cost nothing until threads use them.
  memory_.reset(std::calloc(room, 1));
  void* start = memory_.get();
  if (start == nullptr) throw std::bad_alloc();
  prefer_huge_pages(start, room);
  slots_ = {static_cast<Slot*>(std::align(alignment, bytes, start, room)), bytes / sizeof(Slot)};
  pages_.emplace(std::as_writable_bytes(slots_));
}

void SharedWords::prefetch_to_write(uint64_t hash) const {
#ifdef __x86_64__
  // The builtin gives this instruction only under a flag, though any x86-64 processor takes it.
  asm("prefetchw %0" ::"m"(slot_of(hash).header));
#else
  __builtin_prefetch(&slot_of(hash), 1);
#endif
}

bool SharedWords::find(std::string_view word, uint64_t hash, Buffer<TokenId>& ids) const {
  Slot& slot = slot_of(hash);
  const uint64_t before = read(slot.header);
  const auto header = std::bit_cast<Header>(before);
  if (header.tag != tag_of(hash) || header.length != word.size() || header.is_locked()) {
    return false;
  }
  Payload payload;
  for (size_t i = 0; i < payload.size(); ++i) payload[i] = read(slot.payload[i]);
  const char* bytes = reinterpret_cast<const char*>(&payload) + header.count * sizeof(TokenId);
  if (read(slot.header) != before || std::string_view(bytes, word.size()) != word) return false;
  TokenId* out = ids.make_room(sizeof(Payload) / sizeof(TokenId));
  std::memcpy(out, &payload, sizeof(Payload));
  ids.commit(out + header.count);
  return true;
}

void SharedWords::insert(std::string_view word, uint64_t hash, std::span<const TokenId> ids) {
  if (ids.size_bytes() + word.size() > sizeof(Payload)) return;
  Payload payload{};
  const std::span id_bytes = std::as_bytes(ids);
  auto* out = std::copy(id_bytes.begin(), id_bytes.end(), reinterpret_cast<std::byte*>(&payload));
  std::memcpy(out, word.data(), word.size());

  Slot& slot = slot_of(hash);
  uint64_t before = read(slot.header);
  const auto old = std::bit_cast<Header>(before);
  const auto header = [&](uint32_t step) {
    return std::bit_cast<uint64_t>(Header{old.version + step, tag_of(hash),
                                          static_cast<uint8_t>(word.size()),
                                          static_cast<uint8_t>(ids.size())});
  };
  if (old.is_locked() || !std::atomic_ref(slot.header).compare_exchange_strong(before, header(1))) {
    return;
  }
  for (size_t i = 0; i < payload.size(); ++i) write(slot.payload[i], payload[i]);
  write(slot.header, header(2));
}

}  // namespace hotops::tokenizer
