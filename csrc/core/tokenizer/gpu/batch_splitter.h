#pragma once

#include "core/tokenizer/gpu/tables.h"

namespace hotops::tokenizer::gpu {

// Finds where a batch's words and added tokens start.
class BatchSplitter {
 public:
  // Checks the offsets and the UTF-8. The batch's report then says whether split() may be called.
  BatchSplitter(Device& device, const Tables& tables, const Batch& batch);

  void split(bool split_special_tokens);

  int64_t blocks() const { return blocks_; }
  Mask starts() const { return mask(kStarts); }
  Mask taken() const { return mask(kTaken); }
  std::array<Mask, kTokenSets> token_starts() const { return {mask(kTokens), mask(kTokens + 1)}; }

 private:
  enum {
    kEdges,
    kSpareEdges,
    kCuts,
    kMatches,
    kTaken,
    kStarts,
    kTokens,
    kMasks = kTokens + kTokenSets
  };

  Mask mask(int index) const { return {memory_.get() + index * blocks_}; }

  Device& device_;
  const Tables& tables_;
  Batch batch_;
  int64_t blocks_;
  DeviceArray<uint32_t> memory_;
};

}  // namespace hotops::tokenizer::gpu
