// The kinds of row that fp8_rows.cu quantises: copies, changed rows, an RMS norm, and a gated
// activation with its backward pass.
#pragma once

#include <cuda_fp8.h>

#include "core/common/block_reduce.cuh"
#include "core/common/pack.cuh"
#include "core/nn/fp8.h"

namespace hotops::nn {

inline constexpr int kMaxFp8Threads = 512;

using Bfloat = __nv_bfloat16;

__device__ inline Floats<8> widen_fp8(uint2 bits, float scale) {
  const auto pairs = same_bits<Pack<uint16_t, 4>>(bits);
  return generate<8>([&](int i) {
    const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pairs[i / 2], __NV_E4M3));
    return (i % 2 == 0 ? pair.x : pair.y) * scale;
  });
}

__device__ inline Floats<8> widen_bfloats(uint4 bits) {
  return widen(same_bits<Pack<Bfloat, 8>>(bits));
}

__device__ inline uint4 as_bfloats(const Floats<8>& values) {
  return same_bits<uint4>(narrow<Bfloat>(values));
}

template <class T>
__device__ const uint4* packs_of_row(StridedRows<const void> matrix, int64_t row) {
  return reinterpret_cast<const uint4*>(static_cast<const T*>(matrix.data) + row * matrix.stride);
}

// A kind of row makes `kSegments` packs of type T at each position. The first `kFirstSegments` lie
// side by side in the first output, and the others in the second. A thread issues `kBatch` loads
// before it uses one.
template <int kCount>
struct Segments {
  uint4 packs[kCount];
};

template <class Value>
struct CopiedRow {
  using T = Value;
  using Arguments = Fp8Parts;
  static constexpr int kSegments = 1, kFirstSegments = 1, kBatch = 4;

  __device__ CopiedRow(const Fp8Parts& parts, int64_t row)
      : second_start(parts.widths[0] / kPackSize<T>),
        third_start(second_start + parts.widths[1] / kPackSize<T>),
        first(packs_of_row<T>(parts.matrices[0], row)),
        second(packs_of_row<T>(parts.matrices[1], row) - second_start),
        third(packs_of_row<T>(parts.matrices[2], row) - third_start) {}

  __device__ uint4 load(int pack) const {
    return __ldg((pack < second_start ? first : pack < third_start ? second : third) + pack);
  }
  __device__ Segments<1> make(uint4 loaded) const { return {{loaded}}; }

  int second_start, third_start;
  const uint4 *first, *second, *third;
};

template <class Value>
struct FingerprintedRow : CopiedRow<Value> {
  using Arguments = Fp8ChangedRows;
  using CopiedRow<Value>::kBatch;

  // Compares and stores the fingerprint. A row that has changed is then read a second time.
  __device__ FingerprintedRow(const Fp8ChangedRows& args, int64_t row)
      : CopiedRow<Value>(args, row) {
    const int packs = this->second_start;
    const uint64_t before = args.is_new ? 0 : args.fingerprints[row];
    uint64_t sum = 0;
    for (int start = threadIdx.x; start < packs; start += kBatch * blockDim.x) {
      uint4 loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pack = start + i * blockDim.x;
        if (pack < packs) loaded[i] = __ldg(this->first + pack);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pack = start + i * blockDim.x;
        if (pack >= packs) break;
        const auto halves = same_bits<Pack<uint64_t, 2>>(loaded[i]);
        sum += fingerprint_term(pack, halves[0], halves[1]);
      }
    }
    __shared__ uint64_t partial[kMaxFp8Threads / kWarpSize];
    sum = reduce_in_block(sum, partial, [](uint64_t a, uint64_t b) { return a + b; });
    is_unchanged = !args.is_new && sum == before;
    if (!is_unchanged && threadIdx.x == 0) args.fingerprints[row] = sum;
  }

  bool is_unchanged;
};

struct RmsNormedRow {
  using T = Bfloat;
  using Arguments = NormForward;
  static constexpr int kSegments = 1, kFirstSegments = 1, kBatch = 4;

  // Adds the residual and finds rstd. Each thread later reads its own packs again, from the cache.
  __device__ RmsNormedRow(const NormForward& args, int64_t row)
      : input(packs_of_row<T>({args.input.data, args.width}, row)),
        weight(static_cast<const uint4*>(args.weight.data)),
        weight_offset(args.weight_offset) {
    const int packs = static_cast<int>(args.width / 8);
    const bool adds = args.residual.data != nullptr;
    const uint4* residual = packs_of_row<T>({args.residual.data, args.width}, row);
    uint4* sum = static_cast<uint4*>(args.sum.data) + row * packs;
    float squares = 0.f;
    for (int start = threadIdx.x; start < packs; start += kBatch * blockDim.x) {
      uint4 x[kBatch] = {}, y[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pack = start + i * blockDim.x;
        if (pack < packs) x[i] = input[pack];
        if (pack < packs && adds) y[i] = residual[pack];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pack = start + i * blockDim.x;
        if (pack < packs && adds) {
          const Floats<8> a = widen_bfloats(x[i]), b = widen_bfloats(y[i]);
          sum[pack] = x[i] = as_bfloats(generate<8>([&](int j) { return a[j] + b[j]; }));
        }
        const Floats<8> values = widen_bfloats(x[i]);
#pragma unroll
        for (int j = 0; j < 8; ++j) squares += values[j] * values[j];
      }
    }
    if (adds) input = sum;
    __shared__ float partial[kMaxFp8Threads / kWarpSize];
    squares = reduce_in_block(squares, partial, [](float a, float b) { return a + b; });
    rstd = rsqrtf(squares / static_cast<float>(args.width) + args.epsilon);
    if (threadIdx.x == 0 && args.moments != nullptr) args.moments[row] = {0.f, rstd};
  }

  __device__ Segments<2> load(int pack) const { return {{input[pack], __ldg(weight + pack)}}; }
  __device__ Segments<1> make(const Segments<2>& loaded) const {
    const Floats<8> x = widen_bfloats(loaded.packs[0]), gain = widen_bfloats(loaded.packs[1]);
    return {
        {as_bfloats(generate<8>([&](int i) { return x[i] * rstd * (gain[i] + weight_offset); }))}};
  }

  const uint4 *input, *weight;
  float weight_offset, rstd;
};

template <class A>
struct GatedRow {
  using T = Bfloat;
  using Arguments = Gated;
  static constexpr int kSegments = 3, kFirstSegments = 1, kBatch = 4;

  __device__ GatedRow(const Gated& args, int64_t row)
      : gates(packs_of_row<T>(args.gate, row)), ups(packs_of_row<T>(args.up, row)) {}

  __device__ Segments<2> load(int pack) const { return {{__ldg(gates + pack), __ldg(ups + pack)}}; }
  __device__ Segments<3> make(const Segments<2>& loaded) const {
    const Floats<8> x = widen_bfloats(loaded.packs[0]), up = widen_bfloats(loaded.packs[1]);
    const Floats<8> product = generate<8>([&](int i) { return A::at(x[i]).value * up[i]; });
    return {{as_bfloats(product), loaded.packs[0], loaded.packs[1]}};
  }

  const uint4 *gates, *ups;
};

// Gives the product too.
template <class A>
__device__ Segments<2> gated_gradients(const Floats<8>& x, const Floats<8>& up, const Floats<8>& dy,
                                       Floats<8>& product) {
  Floats<8> grad_up;
  const Floats<8> grad_gate = generate<8>([&](int i) {
    const auto [value, slope] = A::at(x[i]);
    product[i] = value * up[i];
    grad_up[i] = dy[i] * value;
    return dy[i] * up[i] * slope;
  });
  return {{as_bfloats(grad_gate), as_bfloats(grad_up)}};
}

template <class A>
struct GatedGradientRow {
  using T = Bfloat;
  static constexpr int kSegments = 2, kFirstSegments = 2, kBatch = 2;

  struct Arguments : Gated {
    const void* grad_output;
  };
  struct Loaded {
    uint4 gradient, gate, up;
    int pack;
  };

  __device__ GatedGradientRow(const Arguments& args, int64_t row)
      : gradients(packs_of_row<T>({args.grad_output, args.width}, row)),
        gates(packs_of_row<T>(args.gate, row)),
        ups(packs_of_row<T>(args.up, row)),
        products(args.output.data == nullptr
                     ? nullptr
                     : static_cast<T*>(args.output.data) + row * args.output.stride) {}

  __device__ Loaded load(int pack) const {
    return {__ldg(gradients + pack), __ldg(gates + pack), __ldg(ups + pack), pack};
  }
  __device__ Segments<2> make(const Loaded& loaded) const {
    Floats<8> product;
    const Segments<2> made =
        gated_gradients<A>(widen_bfloats(loaded.gate), widen_bfloats(loaded.up),
                           widen_bfloats(loaded.gradient), product);
    if (products != nullptr) store(products + 8 * int64_t{loaded.pack}, product);
    return made;
  }

  const uint4 *gradients, *gates, *ups;
  T* products;
};

template <class A>
struct Fp8GatedGradientRow {
  using T = Bfloat;
  using Arguments = Fp8GatedBackward;
  static constexpr int kSegments = 3, kFirstSegments = 2, kBatch = 4;

  struct Loaded {
    uint4 gradient;
    uint2 gate, up;
  };

  __device__ Fp8GatedGradientRow(const Fp8GatedBackward& args, int64_t row)
      : gradients(packs_of_row<T>({args.grad_output, args.width}, row)),
        gates(reinterpret_cast<const uint2*>(args.gate_up + 2 * row * args.width)),
        ups(gates + args.width / 8),
        scale(args.scales[row]) {}

  __device__ Loaded load(int pack) const {
    return {__ldg(gradients + pack), __ldg(gates + pack), __ldg(ups + pack)};
  }
  __device__ Segments<3> make(const Loaded& loaded) const {
    Floats<8> product;
    const Segments<2> made =
        gated_gradients<A>(widen_fp8(loaded.gate, scale), widen_fp8(loaded.up, scale),
                           widen_bfloats(loaded.gradient), product);
    return {{made.packs[0], made.packs[1], as_bfloats(product)}};
  }

  const uint4* gradients;
  const uint2 *gates, *ups;
  float scale;
};

}  // namespace hotops::nn
