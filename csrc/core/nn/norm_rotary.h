// An RMS norm of each head of q and of k, and then the rotary embedding that pairs a head's two
// halves. All buffers are contiguous.
#pragma once

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops::nn {

// A thread holds a pack of each half, and a head's threads share a warp.
constexpr bool has_norm_rotary_kernel(int64_t dim, DType type) {
  const int64_t pair_of_packs = type == DType::kFloat32 ? 8 : 16;
  return dim > 0 && dim % pair_of_packs == 0 && dim <= 32 * pair_of_packs;
}

// The first three are [tokens, count, dim].
struct NormedHeads {
  const void* input;
  const void* grad_output;  // only in the backward pass
  void* result;             // the output, or the input's gradient
  int count;
  ConstBuffer weight;  // of any type
  Buffer grad_weight;  // of any type; may be absent
};

struct NormRotary {
  int64_t tokens;
  int dim;
  DType type;
  NormedHeads q;
  NormedHeads k;
  float epsilon;
  float weight_offset;
  ConstBuffer cos;  // [table_rows, dim], of any type; a token reads row token % table_rows
  ConstBuffer sin;
  int64_t table_rows;
};

void norm_rotary_forward_cuda(const NormRotary& args, Stream stream);

void norm_rotary_backward_cuda(const NormRotary& args, const AllocateFloats& allocate,
                               Stream stream);

}  // namespace hotops::nn
