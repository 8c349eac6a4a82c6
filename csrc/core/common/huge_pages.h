// On small pages, faults cost more than the work that fills a large array, and TLB misses more than
// the lookups in a large table.
#pragma once

#include <cstddef>
#include <new>

namespace hotops {

inline constexpr size_t kHugePageBytes = 2 << 20;

// Only a hint, and none for less than one huge page.
void prefer_huge_pages(void* memory, size_t bytes);

template <class Item>
struct HugePageAllocator {
  using value_type = Item;

  static std::align_val_t alignment(size_t count) {
    return std::align_val_t{count * sizeof(Item) < kHugePageBytes ? alignof(Item) : kHugePageBytes};
  }
  Item* allocate(size_t count) {
    void* memory = operator new(count * sizeof(Item), alignment(count));
    prefer_huge_pages(memory, count * sizeof(Item));
    return static_cast<Item*>(memory);
  }
  void deallocate(Item* items, size_t count) { operator delete(items, alignment(count)); }
  bool operator==(const HugePageAllocator&) const = default;
};

}  // namespace hotops
