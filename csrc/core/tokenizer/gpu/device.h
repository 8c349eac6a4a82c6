#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/common/portability.h"

namespace hotops::tokenizer::gpu {

struct Step;

template <class Item>
using DeviceArray = std::shared_ptr<Item[]>;

// A GPU and one stream on it. Work runs in the order in which it is queued, and memory may be
// dropped while queued work still uses it.
class Device {
 public:
  virtual ~Device() = default;

  // Tells the machine's GPUs apart.
  virtual int index() const = 0;
  virtual std::shared_ptr<void> allocate_bytes(size_t count) = 0;
  virtual void zero_bytes(void* memory, size_t count) = 0;
  // Either side may be in host memory. A source there may change as soon as this returns.
  virtual void copy_bytes(void* to, const void* from, size_t count) = 0;
  virtual void run(const Step& step, int64_t items) = 0;
  // Replaces each value with the sum of those before it.
  virtual void exclusive_sum(uint32_t* values, int64_t count) = 0;
  virtual void exclusive_sum(int64_t* values, int64_t count) = 0;
  // Returns when all queued work is done.
  virtual void wait() = 0;

  template <class Item>
  DeviceArray<Item> allocate(size_t count) {
    return std::static_pointer_cast<Item[]>(
        allocate_bytes(std::max<size_t>(count, 1) * sizeof(Item)));
  }

  template <class Item>
  DeviceArray<Item> zeros(size_t count) {
    DeviceArray<Item> array = allocate<Item>(count);
    zero_bytes(array.get(), count * sizeof(Item));
    return array;
  }

  template <class Item>
  void copy(Item* to, const Item* from, size_t count) {
    if (count > 0) copy_bytes(to, from, count * sizeof(Item));
  }

  template <class Item>
  DeviceArray<Item> upload(const Item* items, size_t count) {
    DeviceArray<Item> array = allocate<Item>(count);
    copy(array.get(), items, count);
    return array;
  }

  template <class Item>
  std::vector<Item> download(const Item* items, size_t count) {
    std::vector<Item> on_host(count);
    copy(on_host.data(), items, count);
    wait();
    return on_host;
  }

  template <class Item>
  Item read(const Item* item) {
    return download(item, 1)[0];
  }
};

using Allocate = std::function<std::shared_ptr<void>(size_t bytes)>;

// Only in a CUDA build. GPU `index` must be current, and `allocate` must order its memory on
// `stream`, as torch's allocator does.
std::unique_ptr<Device> cuda_device(int index, Stream stream, Allocate allocate);

}  // namespace hotops::tokenizer::gpu
