#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <vector>

namespace hotops {

// A lock-free pool of reusable objects. A fork can leave no lock held: the child only lacks the
// objects that were in use.
template <class Item>
class ObjectPool {
 public:
  ObjectPool() = default;
  ObjectPool(const ObjectPool&) = delete;
  ObjectPool& operator=(const ObjectPool&) = delete;
  ~ObjectPool() { clear(); }

  // Null if there is none.
  Item* take() {
    for (size_t i = 0, home = home_slot(); i < slots_.size(); ++i) {
      auto& slot = slots_[(home + i) % slots_.size()];
      if (slot.load(std::memory_order_relaxed) == nullptr) continue;
      if (Item* item = slot.exchange(nullptr)) return item;
    }
    return nullptr;
  }

  // Deletes the item if there is no room.
  void put(Item* item) noexcept {
    for (size_t i = 0, home = home_slot(); i < slots_.size(); ++i) {
      Item* vacant = nullptr;
      if (slots_[(home + i) % slots_.size()].compare_exchange_strong(vacant, item)) return;
    }
    delete item;
  }

  // Holds the items until all are visited, so that none is seen twice.
  template <class Visit>
  void for_each(const Visit& visit) {
    std::vector<std::unique_ptr<Item>> taken;
    taken.reserve(slots_.size());
    for (auto& slot : slots_) {
      if (Item* item = slot.exchange(nullptr)) taken.emplace_back(item);
    }
    for (const auto& item : taken) visit(*item);
    for (auto& item : taken) put(item.release());
  }

  void clear() {
    for (auto& slot : slots_) delete slot.exchange(nullptr);
  }

 private:
  // A thread looks here first, so it usually gets back the object that is in its core's cache.
  static size_t home_slot() {
    static std::atomic<size_t> threads_seen;
    thread_local const size_t home = threads_seen++;
    return home;
  }

  std::array<std::atomic<Item*>, 256> slots_{};
};

}  // namespace hotops
