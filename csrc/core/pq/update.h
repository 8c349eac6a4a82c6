// The centre update: in each subspace, the codeword with the least summed distance to the members.
#pragma once

#include "core/pq/views.h"

namespace hotops::pq {

template <class Count>
struct CenterUpdate {
  int64_t count;
  int m;
  int k;
  const Count* histogram;  // [count, m, k]
  const float* tables;     // [m, k, k]
  uint8_t* centers;        // [count, m]: those without members are left as they are

  // `coordinate` is a flat index into `centers`.
  HOTOPS_HOST_DEVICE const float* table_of(int64_t coordinate) const {
    return tables + coordinate % m * k * k;
  }
};

template <class Count>
void update_centers_cpu(const CenterUpdate<Count>& update, int threads);

template <class Count>
void update_centers_cuda(const CenterUpdate<Count>& update, Stream stream);

}  // namespace hotops::pq
