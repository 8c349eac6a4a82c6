// SIMD vectors for the CPU. Pass them by reference: their ABI depends on the instruction set.
#pragma once

#include <cstdint>

namespace hotops::pq {

inline constexpr int kLanes = 8;

using FloatLanes [[gnu::vector_size(kLanes * 4), gnu::aligned(4), gnu::may_alias]] = float;
using BitLanes [[gnu::vector_size(kLanes * 4), gnu::aligned(2), gnu::may_alias]] = uint32_t;
using IntLanes [[gnu::vector_size(kLanes * 4), gnu::aligned(4)]] = int32_t;

inline const FloatLanes& lanes_at(const float* values) {
  return *reinterpret_cast<const FloatLanes*>(values);
}

// In each lane, the smallest distance so far and the first index that had it.
struct LaneMinima {
  FloatLanes distances = FloatLanes{} + __builtin_inff();
  IntLanes indices{};

  void offer(const FloatLanes& candidates, int index) {
    const IntLanes closer = candidates < distances;
    distances = candidates < distances ? candidates : distances;
    indices = closer ? IntLanes{} + index : indices;
  }
};

}  // namespace hotops::pq
