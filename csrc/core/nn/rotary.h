// Rotary position embedding (RoPE). A pair (a, b) of a head's values becomes (a cos - b sin, b cos
// + a sin), each with the tables' entries of its own column.
#pragma once

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops::nn {

// Of a [batch, heads, length, dim] tensor, in values. Its last dim is contiguous.
struct HeadStrides {
  int64_t batch;
  int64_t head;
  int64_t token;
};

struct RotatedHeads {
  int count;
  const void* input;
  HeadStrides input_strides;
  void* output;
  HeadStrides output_strides;
};

struct Rotary {
  int64_t batch;
  int64_t length;
  int dim;
  int width;  // the rotated columns; the rest are copied
  DType type;
  RotatedHeads q;
  RotatedHeads k;
  ConstBuffer cos;  // float32, or of `type`
  ConstBuffer sin;  // laid out as cos
  HeadStrides table_strides;
  bool interleaved;  // whether pairs are neighbours, or half the width apart
  bool transposed;   // the backward pass
};

void rotary_cuda(const Rotary& args, Stream stream);

}  // namespace hotops::nn
