#include "core/common/huge_pages.h"

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace hotops {

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  if (bytes < kHugePageBytes) return;
  // From the start of the first page: advice on part of a mapping would make realloc copy it.
  const size_t lead = reinterpret_cast<uintptr_t>(memory) % getpagesize();
  madvise(static_cast<char*>(memory) - lead, bytes + lead, MADV_HUGEPAGE);
#endif
}

PagesAhead::PagesAhead(std::span<std::byte> memory)
    : memory_(memory), next_page_(-reinterpret_cast<uintptr_t>(memory.data()) % kHugePageBytes) {}

void PagesAhead::prepare([[maybe_unused]] size_t filled, [[maybe_unused]] size_t likely_end) {
#ifdef MADV_POPULATE_WRITE
  constexpr size_t kLeadBytes = 4 * kHugePageBytes;
  size_t page = next_page_;
  if (page >= likely_end || page > filled + kLeadBytes || page + kHugePageBytes > memory_.size()) {
    return;
  }
  // Unlike a write, it can't undo another thread's.
  if (next_page_.compare_exchange_strong(page, page + kHugePageBytes)) {
    madvise(&memory_[page], 1, MADV_POPULATE_WRITE);
  }
#endif
}

}  // namespace hotops
