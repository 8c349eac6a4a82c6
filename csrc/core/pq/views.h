// The matrices that the PQ launchers read. They own no memory.
#pragma once

#include "core/pq/arithmetic.h"

namespace hotops::pq {

inline constexpr int kMaxCodewords = 256;
inline constexpr int64_t kMaxCenters = 1'000'000;

struct Shape {
  int m;      // subspaces
  int k;      // codewords in each
  int width;  // of a piece

  HOTOPS_HOST_DEVICE int columns() const { return m * width; }
};

// [m, k, width]
struct Codewords : Shape {
  const float* data;

  HOTOPS_HOST_DEVICE const float* at(int subspace, int code) const {
    return data + (int64_t{subspace} * k + code) * width;
  }
};

// [count, m]
struct Codes {
  const uint8_t* data;
  int64_t count;
  int m;

  HOTOPS_HOST_DEVICE const uint8_t* operator[](int64_t row) const { return data + row * m; }
};

enum class RowType : uint8_t { kUInt8, kInt16, kFloat16, kBFloat16, kFloat32, kFloat64 };

// Vectors with any strides, read as float32.
struct Rows {
  const void* data;
  RowType type;
  int64_t count;
  int64_t row_stride;
  int64_t column_stride;

  HOTOPS_HOST_DEVICE float at(int64_t row, int column) const {
    const int64_t index = row * row_stride + column * column_stride;
    switch (type) {
      case RowType::kUInt8:
        return read<uint8_t>(index);
      case RowType::kInt16:
        return read<int16_t>(index);
      case RowType::kFloat16:
        return from_float16(read<uint16_t>(index));
      case RowType::kBFloat16:
        return from_bits(uint32_t{read<uint16_t>(index)} << 16);
      case RowType::kFloat32:
        return read<float>(index);
      default:
        return static_cast<float>(read<double>(index));
    }
  }

 private:
  template <class T>
  HOTOPS_HOST_DEVICE T read(int64_t index) const {
    return static_cast<const T*>(data)[index];
  }

  HOTOPS_HOST_DEVICE static float from_float16(uint32_t half) {
    const uint32_t magnitude = half & 0x7fff;
    const uint32_t sign = (half & 0x8000) << 16;
    if (magnitude >= 0x7c00) return from_bits(sign | magnitude << 13 | bits_of(kInfinity));
    // Multiplying corrects the exponent's bias, and normalises subnormal values.
    return from_bits(sign | magnitude << 13) * 0x1p112f;
  }
};

}  // namespace hotops::pq
