// On small pages, faults cost more than the work that fills a large array, and TLB misses more than
// the lookups in a large table.
#pragma once

#include <atomic>
#include <cstddef>
#include <new>
#include <span>

namespace hotops {

inline constexpr size_t kHugePageBytes = 2 << 20;

// Only a hint, and none for less than one huge page.
void prefer_huge_pages(void* memory, size_t bytes);

// For threads that fill one array together. If all came to a new huge page at once, each would zero
// one of its own and wait.
class PagesAhead {
 public:
  explicit PagesAhead(std::span<std::byte> memory);

  // Has the system supply one more page before `likely_end`, if few are ready after `filled`. Both
  // count bytes. Only a hint.
  void prepare(size_t filled, size_t likely_end);

 private:
  std::span<std::byte> memory_;
  std::atomic<size_t> next_page_;  // Its offset.
};

// Zeroed memory from the system, which costs nothing until it is touched.
class ZeroedPages {
 public:
  explicit ZeroedPages(size_t bytes);
  ZeroedPages(const ZeroedPages&) = delete;
  ZeroedPages& operator=(const ZeroedPages&) = delete;
  ~ZeroedPages();

  template <class Item>
  std::span<Item> as() const {
    return {reinterpret_cast<Item*>(memory_.data()), memory_.size() / sizeof(Item)};
  }

  // The threads that call it share the work, and return when all pages are there. A page that is
  // first read and then written would fault twice, and may not stay huge.
  void populate_together();

 private:
  std::span<std::byte> mapping_;
  std::span<std::byte> memory_;
  std::atomic<size_t> claimed_bytes_ = 0;
  std::atomic<size_t> ready_bytes_ = 0;
};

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
