// The elementwise steps of k-means on float32 vectors. See cells.h for how they are run.
#pragma once

#include "core/pq/flat.h"

namespace hotops::pq {

// Cells: [pairs, 1].
struct MeasurePairs {
  Vectors rows;
  Vectors vectors;
  const int64_t* pairs;  // [pairs, 2]: a row and a vector
  float* distances;

  HOTOPS_HOST_DEVICE void operator()(int64_t pair, int /*column*/, int /*worker*/) const {
    const float* x = rows[pairs[2 * pair]];
    const float* v = vectors[pairs[2 * pair + 1]];
    float sum = 0.F;
    for (int i = 0; i < rows.width; ++i) sum += squared_difference(x[i], v[i]);
    distances[pair] = sum;
  }
};

// Scales rows to length 1. One that is all zero or not finite gets a NaN. Cells: [rows, 1].
template <class T>
struct Normalize {
  const T* rows;
  int width;
  float* unit_rows;

  HOTOPS_HOST_DEVICE void operator()(int64_t row, int /*column*/, int /*worker*/) const {
    constexpr int kSums = 8;
    const T* values = rows + row * width;
    const double scale = safe_scale(values);
    double sums[kSums] = {};
    const auto square = [&](int i) {
      const double value = product(static_cast<double>(values[i]), scale);
      return product(value, value);
    };
    int first = 0;
    for (; first + kSums <= width; first += kSums) {
      for (int lane = 0; lane < kSums; ++lane) sums[lane] += square(first + lane);
    }
    double norm = 0;
    for (; first < width; ++first) norm += square(first);
    for (const double sum : sums) norm += sum;
    const double factor = 1 / sqrt(norm);
    for (int i = 0; i < width; ++i) {
      const double value = product(static_cast<double>(values[i]), scale);
      unit_rows[row * width + i] = static_cast<float>(product(value, factor));
    }
  }

 private:
  // A power of two that keeps the squares within float64's range.
  HOTOPS_HOST_DEVICE double safe_scale(const T* values) const {
    if (sizeof(T) == sizeof(float)) return 1;
    double largest = 0;
    for (int i = 0; i < width; ++i) largest = fmax(largest, fabs(static_cast<double>(values[i])));
    return largest > 0x1p300 ? 0x1p-600 : largest < 0x1p-300 ? 0x1p600 : 1;
  }
};

// Adds each row to its cluster's sum, in fixed point. Scaled values must lie below 2^51.
// Cells: [rows, width].
struct AddToClusters {
  Vectors rows;
  const int32_t* labels;
  const double* scales;  // [width]
  int64_t* sums;         // [clusters, width]

  HOTOPS_HOST_DEVICE void operator()(int64_t row, int column, int /*worker*/) const {
    // Adding 1.5 * 2^52 rounds to an integer in the low bits. Unlike llrint, it vectorises.
    constexpr int64_t kBitsOfZero = 0x4338'0000'0000'0000;
    const double shifted = product(double{rows[row][column]}, scales[column]) + 0x1.8p52;
    int64_t bits = 0;
    memcpy(&bits, &shifted, sizeof(bits));
    int64_t* sum = sums + int64_t{labels[row]} * rows.width + column;
#ifdef __CUDA_ARCH__
    atomicAdd(reinterpret_cast<unsigned long long*>(sum), bits - kBitsOfZero);
#else
    *sum += bits - kBitsOfZero;
#endif
  }
};

// Runs all the cells. Each thread takes whole clusters, so the sums need no copies.
void add_to_clusters_cpu(const AddToClusters& step, int threads);

}  // namespace hotops::pq
