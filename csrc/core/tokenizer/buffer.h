#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <span>
#include <type_traits>
#include <utility>

#include "core/common/huge_pages.h"

namespace hotops::tokenizer {

struct FreeMemory {
  void operator()(void* memory) const { std::free(memory); }
};

// A growable array that hot loops write through a raw pointer. Unlike std::vector it doesn't zero
// new capacity, and realloc grows a large one without copying it.
template <class Item>
class Buffer {
  static_assert(std::is_trivially_copyable_v<Item>);

 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(const Buffer&) = delete;
  Buffer& operator=(Buffer&& other) noexcept {
    items_ = std::move(other.items_);
    size_ = std::exchange(other.size_, 0);
    capacity_ = std::exchange(other.capacity_, 0);
    return *this;
  }
  ~Buffer() = default;

  Item* data() const { return items_.get(); }
  size_t size() const { return size_; }
  size_t capacity() const { return capacity_; }
  std::span<const Item> items() const { return {data(), size_}; }

  // Reserves space for `count` more items and returns the end pointer. Write items there, then pass
  // the new end to commit().
  Item* make_room(size_t count) {
    if (size_ + count > capacity_) reallocate(std::max(size_ + count, 2 * capacity_));
    return data() + size_;
  }
  void commit(const Item* end) { size_ = end - data(); }

  void push_back(Item item) {
    *make_room(1) = item;
    ++size_;
  }
  void append(std::span<const Item> items) {
    commit(std::copy(items.begin(), items.end(), make_room(items.size())));
  }
  void drop_last(size_t count) { size_ -= count; }
  void clear() { size_ = 0; }
  void reserve(size_t capacity) { reallocate(std::max(capacity, capacity_)); }
  void shrink_to(size_t capacity) { reallocate(std::max<size_t>({capacity, size_, 1})); }
  void shrink_to_fit() { shrink_to(size_); }

 private:
  void reallocate(size_t capacity) {
    Item* old = items_.release();
    auto* moved = static_cast<Item*>(std::realloc(old, capacity * sizeof(Item)));
    items_.reset(moved != nullptr ? moved : old);
    if (moved == nullptr) throw std::bad_alloc();
    if (capacity > capacity_) prefer_huge_pages(moved, capacity * sizeof(Item));
    capacity_ = capacity;
  }

  std::unique_ptr<Item, FreeMemory> items_;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

// Frees large buffers, so that one huge document doesn't pin their memory in a pool.
template <class... Items>
void drop_if_large(Buffer<Items>&... buffers) {
  constexpr size_t kKeptBytes = 1 << 20;
  const auto drop = []<class Item>(Buffer<Item>& buffer) {
    if (buffer.capacity() * sizeof(Item) > kKeptBytes) buffer = {};
  };
  (drop(buffers), ...);
}

}  // namespace hotops::tokenizer
