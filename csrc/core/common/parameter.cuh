// Loads the weights or biases that go with a row's pack. The parameter vector is aligned, but a
// row's packs may start at any column of it.
#pragma once

#include "core/common/pack.cuh"

namespace hotops {

// Each reader loads N values at a column of a vector. A vector that is null reads as `absent`.

struct ScalarReader {
  template <int N, class T>
  __device__ static Floats<N> load(const T* vector, int column, float absent) {
    return vector == nullptr ? filled<N>(absent) : load_singly<N>(vector + column);
  }
};

// The values start `kWords` 32-bit words into an aligned pack, and with kShifted maybe two bytes
// more. Then the aligned pack after theirs is read too, so it must exist.
template <bool kShifted, int kWords = 0>
struct PackReader {
  template <int N, class T>
  __device__ static Floats<N> load(const T* vector, int column, float absent) {
    constexpr int kValues = std::min(N, kPackSize<T>);
    constexpr int kPacks = N / kValues + (kShifted ? 1 : 0);
    using Bits = PackBits<T, kValues>;
    const int start = kShifted ? column & -kValues : column;
    // Only the loads depend on the null test, so that loads from several vectors overlap.
    Bits packs[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      packs[i] = same_bits<Bits>(narrow<T>(filled<kValues>(absent)));
      if (vector != nullptr) packs[i] = __ldg(reinterpret_cast<const Bits*>(vector + start) + i);
    }
    const auto words = same_bits<Pack<uint32_t, sizeof(packs) / 4>>(packs);
    Pack<uint32_t, sizeof(T) * N / 4> values;
#pragma unroll
    for (int i = 0; i < sizeof(values) / 4; ++i) {
      values[i] = words[kWords + i];
      if constexpr (kShifted && sizeof(T) == 2) {
        values[i] = __funnelshift_r(values[i], words[kWords + i + 1], 16 * column);
      }
    }
    return widen(same_bits<Pack<T, N>>(values));
  }
};

// Calls body(reader) with the reader for packs at `column` and at multiples of N from it.
// The shift is a template argument, chosen once for the row, so no load needs run-time indexing.
template <int N, class T, int kWords = 0, class Body>
__device__ __forceinline__ void with_shifted_reader(int column, const Body& body) {
  constexpr int kValues = std::min(N, kPackSize<T>);
  if constexpr (kWords + 1 < sizeof(T) * kValues / 4) {
    if ((column & (kValues - 1)) * sizeof(T) / 4 != kWords) {
      return with_shifted_reader<N, T, kWords + 1>(column, body);
    }
  }
  body(PackReader<true, kWords>{});
}

}  // namespace hotops
