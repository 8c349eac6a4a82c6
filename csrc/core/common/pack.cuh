// Packs of up to 16 bytes, the unit in which kernels move memory. A pack is addressed by its first
// column in a row; one that overhangs either end of the row is an edge, and moves value by value.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "core/common/buffer.h"
#include "core/common/dispatch.cuh"

namespace hotops {

template <class T, int N>
struct alignas(std::min<size_t>(sizeof(T) * N, kBufferAlignment)) Pack {
  T values[N];
  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

template <int N>
using Floats = Pack<float, N>;

// The values in a pack, for a kernel that moves all of these types.
template <class... Types>
inline constexpr int kPackSize = kBufferAlignment / std::max({sizeof(Types)...});

template <int N, class Generator>
__device__ __forceinline__ Floats<N> generate(const Generator& generator) {
  Floats<N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = generator(i);
  return result;
}

template <int N>
__device__ __forceinline__ Floats<N> filled(float value) {
  return generate<N>([value](int) { return value; });
}

template <class T, int N>
__device__ __forceinline__ Floats<N> widen(const Pack<T, N>& pack) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    // One shift or mask a value; the library's conversion first unpacks the pair.
    uint32_t pairs[N / 2];
    memcpy(pairs, &pack, sizeof(pack));
    return generate<N>([&](int i) {
      return __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000u);
    });
  } else {
    return generate<N>([&](int i) { return static_cast<float>(pack[i]); });
  }
}

template <class T, int N>
__device__ __forceinline__ Pack<T, N> narrow(const Floats<N>& values) {
  if constexpr (std::is_same_v<T, float>) {
    return values;
  } else {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      if constexpr (std::is_same_v<T, __half>) {
        const __half2 pair = __floats2half2_rn(values[i], values[i + 1]);
        memcpy(&pack[i], &pair, sizeof(pair));
      } else {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(values[i], values[i + 1]);
        memcpy(&pack[i], &pair, sizeof(pair));
      }
    }
    return pack;
  }
}

// The built-in type of a pack's size. Copying through it keeps an access in one piece.
template <class P>
using PackBits = std::conditional_t<sizeof(P) == 16, uint4, uint2>;

template <class T, int N>
__device__ __forceinline__ Pack<T, N> read_pack(const void* address) {
  const auto bits = *static_cast<const PackBits<Pack<T, N>>*>(address);
  Pack<T, N> pack;
  static_assert(sizeof(pack) == sizeof(bits));
  memcpy(&pack, &bits, sizeof(pack));
  return pack;
}

template <class T, int N>
__device__ __forceinline__ void write_pack(void* address, const Pack<T, N>& pack) {
  PackBits<Pack<T, N>> bits;
  static_assert(sizeof(pack) == sizeof(bits));
  memcpy(&bits, &pack, sizeof(pack));
  *static_cast<decltype(bits)*>(address) = bits;
}

__device__ __forceinline__ bool in_row(int column, int width) {
  return static_cast<unsigned>(column) < static_cast<unsigned>(width);
}

template <int N>
__device__ __forceinline__ bool is_edge(int column, int width) {
  return column < 0 || column + N > width;
}

// Replaces the values outside the row.
template <int N>
__device__ __forceinline__ Floats<N> masked(Floats<N> values, int column, int width,
                                            float outside) {
  if (is_edge<N>(column, width)) {
    // The empty statement keeps this a branch: selects would cost every pack 2N instructions.
    asm volatile("");
    values = generate<N>([&](int i) { return in_row(column + i, width) ? values[i] : outside; });
  }
  return values;
}

template <int N, class T>
__device__ __forceinline__ Floats<N> load_singly(const T* row, int column, int width) {
  return generate<N>(
      [&](int i) { return in_row(column + i, width) ? static_cast<float>(row[column + i]) : 0.f; });
}

// `row + column` is aligned. Values outside the row read as 0.
template <int N, class T>
__device__ __forceinline__ Floats<N> load(const T* row, int column, int width) {
  if (is_edge<N>(column, width)) return load_singly<N>(row, column, width);
  return widen(read_pack<T, N>(row + column));
}

// `row + column` is aligned. Values outside the row are dropped.
template <class T, int N>
__device__ __forceinline__ void store(T* row, int column, int width, const Floats<N>& values) {
  const Pack<T, N> pack = narrow<T>(values);
  if (!is_edge<N>(column, width)) return write_pack(row + column, pack);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (in_row(column + i, width)) row[column + i] = pack[i];
  }
}

// As `load`, for any column of an aligned vector, such as the weights beside a row that starts
// unaligned: reads the two packs around the values and shifts them in registers.
template <int N, class T>
__device__ __forceinline__ Floats<N> load_unaligned(const T* vector, int column, int width) {
  if constexpr (sizeof(T) * N > kBufferAlignment) {
    const auto low = load_unaligned<N / 2>(vector, column, width);
    const auto high = load_unaligned<N / 2>(vector, column + N / 2, width);
    return generate<N>([&](int i) { return i < N / 2 ? low[i] : high[i - N / 2]; });
  } else {
    const int shift = column & (N - 1);
    const int start = column - shift;
    if (start < 0 || start + (shift == 0 ? N : 2 * N) > width) {
      return load_singly<N>(vector, column, width);
    }
    Pack<T, N> packs[2] = {read_pack<T, N>(vector + start)};
    if (shift != 0) {
      packs[1] = read_pack<T, N>(vector + start + N);
      constexpr int kWords = sizeof(packs[0]) / 4;
      uint32_t words[2 * kWords];
      memcpy(words, packs, sizeof(words));
      const int bytes = shift * sizeof(T);
#pragma unroll
      for (int step = kWords / 2; step > 0; step /= 2) {
#pragma unroll
        for (int i = 0; i < kWords + step; ++i) {
          words[i] = (bytes & (4 * step)) != 0 ? words[i + step] : words[i];
        }
      }
#pragma unroll
      for (int i = 0; i < kWords; ++i)
        words[i] = __funnelshift_r(words[i], words[i + 1], 8 * bytes);
      memcpy(packs, words, sizeof(packs[0]));
    }
    return widen(packs[0]);
  }
}

// A pack of a parameter vector, which is of type T, float32, or absent.
template <int N, class T>
__device__ __forceinline__ Floats<N> load_parameter(ConstBuffer parameter, int column, int width,
                                                    float absent) {
  if (parameter.data == nullptr) return filled<N>(absent);
  if (std::is_same_v<T, float> || parameter.type == DType::kFloat32) {
    return load_unaligned<N>(static_cast<const float*>(parameter.data), column, width);
  }
  return load_unaligned<N>(static_cast<const T*>(parameter.data), column, width);
}

}  // namespace hotops
