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

}  // namespace hotops
