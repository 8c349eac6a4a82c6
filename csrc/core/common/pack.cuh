// A pack is the values of one vector load or store: up to 16 bytes. Kernels move memory in packs,
// and compute on them as floats.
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
  if constexpr (std::is_same_v<T, __nv_bfloat16> && N > 1) {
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
  } else if constexpr (N == 1) {
    return {static_cast<T>(values[0])};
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

// Copying through the built-in type of a pack's size makes the compiler emit one vector access.
template <class T, int N>
using PackBits =
    std::conditional_t<N == 1, T, std::conditional_t<sizeof(T) * N == 16, uint4, uint2>>;

template <class To, class From>
__device__ __forceinline__ To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

template <int N, class T>
__device__ __forceinline__ Pack<T, N> read_pack(const T* aligned) {
  const auto bits = *reinterpret_cast<const PackBits<T, N>*>(aligned);
  return same_bits<Pack<T, N>>(bits);
}

template <int N, class T>
__device__ __forceinline__ Floats<N> load(const T* aligned) {
  return widen(read_pack<N>(aligned));
}

// Also takes more values than one pack holds.
template <int N, class T>
__device__ __forceinline__ Floats<N> load_any(const T* aligned) {
  constexpr int kValues = std::min(N, kPackSize<T>);
  Floats<kValues> parts[N / kValues];
#pragma unroll
  for (int i = 0; i < N / kValues; ++i) parts[i] = load<kValues>(aligned + i * kValues);
  return generate<N>([&](int i) { return parts[i / kValues][i % kValues]; });
}

// To global memory. In some kernels nvcc splits a plain vector store into words, which keeps an
// H200 from its memory's speed.
template <class T, int N>
__device__ __forceinline__ void write_pack(T* aligned, const Pack<T, N>& pack) {
  const auto bits = same_bits<PackBits<T, N>>(pack);
  if constexpr (N == 1) {
    *aligned = bits;
  } else if constexpr (sizeof(pack) == 16) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(aligned), "r"(bits.x),
                 "r"(bits.y), "r"(bits.z), "r"(bits.w)
                 : "memory");
  } else {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(aligned), "r"(bits.x), "r"(bits.y)
                 : "memory");
  }
}

template <class T, int N>
__device__ __forceinline__ void store(T* aligned, const Floats<N>& values) {
  write_pack(aligned, narrow<T>(values));
}

template <int N, class T>
__device__ __forceinline__ Floats<N> load_singly(const T* values) {
  return generate<N>([&](int i) { return static_cast<float>(values[i]); });
}

template <int N>
__device__ __forceinline__ float sum_of(const Floats<N>& values) {
  float sum = values[0];
#pragma unroll
  for (int i = 1; i < N; ++i) sum += values[i];
  return sum;
}

// Skips NaNs, as fmaxf does. 16-bit values are compared two at a time.
template <class T, int N>
__device__ __forceinline__ float max_of(const Pack<T, N>& pack) {
  if constexpr (N == 1) {
    return static_cast<float>(pack[0]);
  } else if constexpr (std::is_same_v<T, float>) {
    float largest = pack[0];
#pragma unroll
    for (int i = 1; i < N; ++i) largest = fmaxf(largest, pack[i]);
    return largest;
  } else {
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    const auto pairs = same_bits<Pack<Pair, N / 2>>(pack);
    Pair largest = pairs[0];
#pragma unroll
    for (int i = 1; i < N / 2; ++i) largest = __hmax2(largest, pairs[i]);
    return static_cast<float>(__hmax(largest.x, largest.y));
  }
}

}  // namespace hotops
