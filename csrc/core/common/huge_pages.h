// Transparent huge pages. With 4 KiB pages, page faults cost more than filling a large array, and
// TLB misses cost more than the lookups in a large table.
#pragma once

#include <atomic>
#include <cstddef>
#include <new>
#include <span>

namespace hotops {

inline constexpr size_t kHugePageBytes = 2 << 20;

// Advises the kernel. It does nothing for less than one huge page.
void prefer_huge_pages(void* memory, size_t bytes);

// Faults in huge pages ahead of the threads that fill one array together. If they all reached a new
// page at once, the kernel would zero a page for each of them while they wait.
class PagesAhead {
 public:
  explicit PagesAhead(std::span<std::byte> memory);

  // Faults in one more page before `likely_end`, if few are ready after `filled`. Both are byte
  // offsets. This is only a hint.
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
