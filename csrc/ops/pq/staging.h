#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

namespace hotops::ops {

// Host bytes that belong at `offset` of a buffer.
struct StagedPiece {
  const char* source;
  int64_t offset;
  int64_t bytes;
};

// Copies pieces, each of which starts where the last one ends, into a contiguous host tensor.
void stage_pieces(const at::Tensor& target, std::span<const StagedPiece> pieces);

}  // namespace hotops::ops
