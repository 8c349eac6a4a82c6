#include "core/common/huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <thread>

namespace hotops {
namespace {

size_t bytes_to_huge_page(std::span<std::byte> memory) {
  return -reinterpret_cast<uintptr_t>(memory.data()) % kHugePageBytes;
}

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  if (bytes < kHugePageBytes) return;
  // From the start of the first page: advice on part of a mapping would make realloc copy it.
  const size_t lead = reinterpret_cast<uintptr_t>(memory) % getpagesize();
  madvise(static_cast<char*>(memory) - lead, bytes + lead, MADV_HUGEPAGE);
#endif
}

PagesAhead::PagesAhead(std::span<std::byte> memory)
    : memory_(memory), next_page_(bytes_to_huge_page(memory)) {}

void PagesAhead::prepare([[maybe_unused]] size_t filled, [[maybe_unused]] size_t likely_end) {
#ifdef MADV_POPULATE_WRITE
  constexpr size_t kLeadBytes = 4 * kHugePageBytes;
  size_t page = next_page_;
  if (page >= likely_end || page > filled + kLeadBytes || page + kHugePageBytes > memory_.size()) {
    return;
  }
  // Unlike writing a zero, this can't overwrite what another thread has stored.
  if (next_page_.compare_exchange_strong(page, page + kHugePageBytes)) {
    madvise(&memory_[page], 1, MADV_POPULATE_WRITE);
  }
#endif
}

ZeroedPages::ZeroedPages(size_t bytes) {
  const bool is_huge = bytes >= kHugePageBytes;
  const size_t room = bytes + (is_huge ? kHugePageBytes : 0);
  void* start = mmap(nullptr, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  prefer_huge_pages(start, room);
  mapping_ = {static_cast<std::byte*>(start), room};
  memory_ = mapping_.subspan(is_huge ? bytes_to_huge_page(mapping_) : 0, bytes);
}

ZeroedPages::~ZeroedPages() { munmap(mapping_.data(), mapping_.size()); }

void ZeroedPages::populate_together() {
  const size_t step = getpagesize();
  while (claimed_bytes_ < memory_.size()) {
    const size_t begin = std::min(claimed_bytes_.fetch_add(kHugePageBytes), memory_.size());
    const size_t end = std::min(begin + kHugePageBytes, memory_.size());
    for (size_t i = begin; i < end; i += step) memory_[i] = {};
    ready_bytes_ += end - begin;
  }
  while (ready_bytes_ < memory_.size()) std::this_thread::yield();
}

}  // namespace hotops
