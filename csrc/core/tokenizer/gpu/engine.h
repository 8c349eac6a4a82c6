#pragma once

#include <map>
#include <mutex>

#include "core/tokenizer/pipeline/pipeline.h"
#include "core/tokenizer/tokenizer.h"

namespace hotops::tokenizer::gpu {

// What a tokenizer keeps on each GPU that it has run on: its tables, and a pool of word caches.
class Engine {
 public:
  Engine(const Pipeline& pipeline, const CachePlan& plan, size_t cache_bytes)
      : pipeline_(pipeline), plan_(plan), cache_bytes_(cache_bytes) {}

  void encode(Device& device, const Tokenizer& cpu, const Input& input, const Output& output,
              const EncodeOptions& options);

  // These two skip the caches that running calls are using.
  Stats stats(int device);
  void drop_caches();

 private:
  struct Resident;

  Resident& resident_on(Device& device);

  const Pipeline& pipeline_;
  const CachePlan& plan_;
  size_t cache_bytes_;
  std::mutex mutex_;
  std::map<int, std::shared_ptr<Resident>> residents_;
};

}  // namespace hotops::tokenizer::gpu
