// Finds each piece's nearest codeword.
#pragma once

#include "core/pq/views.h"

namespace hotops::pq {

// The codewords that are compared at once.
inline constexpr int kCodewordGroup = 16;

struct Encoding {
  Rows rows;
  Shape shape;
  // [m, groups, width, kCodewordGroup], with the last codeword repeated to fill its group.
  const float* grouped_codewords;
  uint8_t* codes;  // [rows, m]
  float* errors;   // [rows, m]: infinity for a piece with no finite distance

  HOTOPS_HOST_DEVICE int groups() const { return ceil_div(shape.k, kCodewordGroup); }

  HOTOPS_HOST_DEVICE const float* codewords_of(int subspace) const {
    return grouped_codewords + int64_t{subspace} * groups() * shape.width * kCodewordGroup;
  }
};

void encode_cpu(const Encoding& encoding, int threads);
void encode_cuda(const Encoding& encoding, Stream stream);

}  // namespace hotops::pq
