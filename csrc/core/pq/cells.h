// Elementwise steps: functors that run once for each cell of a matrix, on either device.
#pragma once

#include <algorithm>
#include <atomic>

#include "core/common/parallel_for.h"
#include "core/common/philox.h"
#include "core/pq/views.h"

namespace hotops::pq {

// Calls step(row, column, worker) on every cell. `worker`, which is below `workers`, picks a copy
// of the step's accumulators. On the CPU, only one thread uses a copy at a time.
template <class Step>
void for_each_cell_cpu(const Step& step, int64_t rows, int columns, int workers) {
  constexpr int64_t kCellsWorthAThread = 1 << 15;
  const int64_t grain =
      std::max(ceil_div<int64_t>(rows, workers), ceil_div<int64_t>(kCellsWorthAThread, columns));
  parallel_for(rows, grain, workers, [&](int64_t begin, int64_t end) {
    const Step local = step;
    const int worker = static_cast<int>(begin / grain);
    for (int64_t row = begin; row < end; ++row) {
      for (int column = 0; column < columns; ++column) local(row, column, worker);
    }
  });
}

template <class Step>
void for_each_cell_cuda(const Step& step, int64_t rows, int columns, int workers, Stream stream);

// Cells: [rows, m].
struct Decode {
  Codes codes;
  Codewords codewords;
  float* vectors;

  HOTOPS_HOST_DEVICE void operator()(int64_t row, int subspace, int /*worker*/) const {
    const float* codeword = codewords.at(subspace, codes[row][subspace]);
    float* piece = vectors + (row * codes.m + subspace) * codewords.width;
    for (int i = 0; i < codewords.width; ++i) piece[i] = codeword[i];
  }
};

// Cells: [m * k, k].
struct FillTables {
  Codewords codewords;
  float* tables;

  HOTOPS_HOST_DEVICE void operator()(int64_t row, int column, int /*worker*/) const {
    const float* a = codewords.data + row * codewords.width;
    const float* b = codewords.at(static_cast<int>(row / codewords.k), column);
    float sum = 0.f;
    for (int i = 0; i < codewords.width; ++i) sum += squared_difference(a[i], b[i]);
    tables[row * codewords.k + column] = sum;
  }
};

// A random number from 0 to 2^63 - 1 for each row. Cells: [rows, 1].
struct DrawRowKeys {
  int64_t first_row;
  uint64_t seed;
  uint64_t draw;
  int64_t* keys;

  HOTOPS_HOST_DEVICE void operator()(int64_t row, int /*column*/, int /*worker*/) const {
    const PhiloxBits bits = philox(seed, first_row + row, draw);
    keys[row] = int64_t{bits.words[0] >> 1} << 32 | bits.words[1];
  }
};

// Sums each codeword's residuals in fixed point, and counts its members.
// Cells: [rows, m * (width + 1)].
struct AddResiduals {
  Rows rows;
  Codes codes;
  Codewords codewords;
  const double* scales;  // [m * width]
  int64_t* sums;         // [workers, m, k, width + 1]

  HOTOPS_HOST_DEVICE void operator()(int64_t row, int slot, int worker) const {
    const int width = codewords.width;
    const int subspace = slot / (width + 1);
    const int i = slot % (width + 1);
    const int code = codes[row][subspace];
    int64_t term = 1;
    if (i < width) {
      const int column = subspace * width + i;
      const double residual = double{rows.at(row, column)} - codewords.at(subspace, code)[i];
      term = llrint(residual * scales[column]);
    }
    const int64_t codeword = (int64_t{worker} * codewords.m + subspace) * codewords.k + code;
    int64_t* sum = sums + codeword * (width + 1) + i;
#ifdef __CUDA_ARCH__
    atomicAdd(reinterpret_cast<unsigned long long*>(sum), term);
#else
    *sum += term;
#endif
  }
};

// Counts the codes of the members of a block of centres. Cells: [rows, m].
template <class Count>
struct CountCodes {
  Codes codes;
  const int32_t* labels;
  int64_t first_center;
  int64_t centers;
  int k;
  Count* histogram;  // [centers, m, k]

  HOTOPS_HOST_DEVICE void operator()(int64_t row, int subspace, int /*worker*/) const {
    const int64_t center = labels[row] - first_center;
    if (center < 0 || center >= centers) return;
    Count* count = histogram + (center * codes.m + subspace) * k + codes[row][subspace];
#ifdef __CUDA_ARCH__
    using Unsigned = std::conditional_t<sizeof(Count) == 4, unsigned, unsigned long long>;
    atomicAdd(reinterpret_cast<Unsigned*>(count), 1);
#else
    std::atomic_ref(*count).fetch_add(1, std::memory_order_relaxed);
#endif
  }
};

}  // namespace hotops::pq
