#pragma once

#include "core/tokenizer/cache/cache_stats.h"
#include "core/tokenizer/gpu/batch_splitter.h"

namespace hotops::tokenizer::gpu {

// The ids of each text before post-processing. Those of a text that is left to the CPU are wrong.
struct PlainIds {
  DeviceArray<uint32_t> ids;
  DeviceArray<int64_t> offsets;
};

// Turns words into ids. It owns a word cache on the GPU, so it serves one call at a time.
class SlabEncoder {
 public:
  SlabEncoder(Device& device, const Tables& tables, size_t cache_bytes);

  // Work that reads the cache may still be queued when it returns.
  PlainIds encode(Device& device, const Batch& batch, const BatchSplitter& splitter,
                  int64_t slab_bytes);

  void add_to(CacheStats& stats) const;

 private:
  struct SlabIds {
    DeviceArray<uint32_t> ids;
    int64_t count;
  };

  SlabIds encode_slab(Device& device, const Slab& slab, const BatchSplitter& splitter,
                      int64_t earlier_ids, int64_t* id_offsets);
  void find_results(Device& device, const Slab& slab, const BatchSplitter& splitter,
                    const SlabWords& words, WordResult* results);

  const Tables& tables_;
  DeviceArray<Atomic64> slots_;
  DeviceArray<uint32_t> cells_;
  WordTable cache_;
  CacheUse use_;
  size_t words_ = 0;
  size_t misses_ = 0;
};

}  // namespace hotops::tokenizer::gpu
