// Quantises rows to FP8 as they are made, with a block for each row. The row waits in shared memory
// until its largest value is known, so each input is read once and only the FP8 bytes are written.
#include <cuda_fp8.h>

#include "core/common/launch.cuh"
#include "core/common/pack.cuh"
#include "core/nn/activations.cuh"
#include "core/nn/fp8.h"

namespace hotops::nn {
namespace {

constexpr int kMaxFp8Threads = 512;
constexpr int kFp8PacksPerThread = 4;
// Two blocks of this size share a multiprocessor. The rest of a longer row is made twice.
constexpr int kMaxStagedFp8Bytes = 108 * 1024;

using Bfloat = __nv_bfloat16;

// Every thread of the block calls it, and gets the result. Each call needs `partial` of its own.
template <class Value, class Combine>
__device__ Value reduce_in_block(Value value, Value* partial, const Combine& combine) {
#pragma unroll
  for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) {
    value = combine(value, __shfl_xor_sync(~0U, value, lanes));
  }
  if (threadIdx.x % kWarpSize == 0) partial[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = partial[0];
  for (int warp = 1; warp < blockDim.x / kWarpSize; ++warp) value = combine(value, partial[warp]);
  return value;
}

// Magnitudes are compared by their bits, in which a NaN is the largest. 16-bit ones go in pairs.
template <class T>
__device__ uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
  return sizeof(T) == 2 ? __vmaxu2(a, b & 0x7fff7fffU) : max(a, b & 0x7fffffffU);
}

template <class T>
__device__ float largest_magnitude(uint32_t bits) {
  if constexpr (sizeof(T) == 2) {
    return same_bits<T>(static_cast<uint16_t>(max(bits >> 16, bits & 0xffffU)));
  } else {
    return __uint_as_float(bits);
  }
}

template <int N>
__device__ void store_fp8(uint8_t* target, const Floats<N>& values, float multiplier) {
  Pack<uint16_t, N / 2> pairs;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    pairs[i] = __nv_cvt_float2_to_fp8x2(
        {values[2 * i] * multiplier, values[2 * i + 1] * multiplier}, __NV_SATFINITE, __NV_E4M3);
  }
  using Bits = std::conditional_t<N == 8, uint2, uint32_t>;
  *reinterpret_cast<Bits*>(target) = same_bits<Bits>(pairs);
}

__device__ Floats<8> widen_fp8(uint2 bits, float scale) {
  const auto pairs = same_bits<Pack<uint16_t, 4>>(bits);
  return generate<8>([&](int i) {
    const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pairs[i / 2], __NV_E4M3));
    return (i % 2 == 0 ? pair.x : pair.y) * scale;
  });
}

__device__ Floats<8> widen_bfloats(uint4 bits) { return widen(same_bits<Pack<Bfloat, 8>>(bits)); }

__device__ uint4 as_bfloats(const Floats<8>& values) {
  return same_bits<uint4>(narrow<Bfloat>(values));
}

template <class T>
__device__ const uint4* packs_of_row(StridedRows<const void*> matrix, int64_t row) {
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

template <class A>
struct GatedGradientRow {
  using T = Bfloat;
  using Arguments = Fp8GatedBackward;
  static constexpr int kSegments = 2, kFirstSegments = 2, kBatch = 4;

  struct Loaded {
    uint4 gradient;
    uint2 gate, up;
  };

  __device__ GatedGradientRow(const Fp8GatedBackward& args, int64_t row)
      : gradients(packs_of_row<T>({args.grad_output, args.width}, row)),
        gates(reinterpret_cast<const uint2*>(args.gate_up + 2 * row * args.width)),
        ups(gates + args.width / 8),
        scale(args.scales[row]) {}

  __device__ Loaded load(int pack) const {
    return {__ldg(gradients + pack), __ldg(gates + pack), __ldg(ups + pack)};
  }
  __device__ Segments<2> make(const Loaded& loaded) const {
    const Floats<8> x = widen_fp8(loaded.gate, scale), up = widen_fp8(loaded.up, scale);
    const Floats<8> dy = widen_bfloats(loaded.gradient);
    Floats<8> grad_up;
    const Floats<8> grad_gate = generate<8>([&](int i) {
      const auto [value, slope] = A::at(x[i]);
      grad_up[i] = dy[i] * value;
      return dy[i] * up[i] * slope;
    });
    return {{as_bfloats(grad_gate), as_bfloats(grad_up)}};
  }

  const uint4* gradients;
  const uint2 *gates, *ups;
  float scale;
};

// A segment has `packs` packs, of which the first `staged` fit in shared memory. A thread reads
// back only what it staged itself.
template <class Row>
__global__ void __launch_bounds__(kMaxFp8Threads, 2)
    fp8_rows_kernel(typename Row::Arguments args, Fp8Output first, Fp8Output second, int packs,
                    int staged) {
  using T = typename Row::T;
  constexpr int N = kPackSize<T>;
  constexpr int kSegments = Row::kSegments, kFirst = Row::kFirstSegments;
  constexpr int kOutputs = kSegments > kFirst ? 2 : 1;
  extern __shared__ uint4 fp8_stage[];
  __shared__ uint32_t partial[kOutputs][kMaxFp8Threads / kWarpSize];
  const int64_t index = blockIdx.x;
  const Row row(args, index);

  uint32_t largest[kOutputs] = {};
  for (int start = threadIdx.x; start < packs; start += Row::kBatch * blockDim.x) {
    decltype(row.load(0)) loaded[Row::kBatch];
#pragma unroll
    for (int i = 0; i < Row::kBatch; ++i) {
      const int pack = start + i * blockDim.x;
      if (pack < packs) loaded[i] = row.load(pack);
    }
#pragma unroll
    for (int i = 0; i < Row::kBatch; ++i) {
      const int pack = start + i * blockDim.x;
      if (pack >= packs) break;
      const Segments<kSegments> made = row.make(loaded[i]);
#pragma unroll
      for (int s = 0; s < kSegments; ++s) {
        const uint4 bits = made.packs[s];
        uint32_t& top = largest[s >= kFirst];
        top = larger_magnitudes<T>(larger_magnitudes<T>(top, bits.x), bits.y);
        top = larger_magnitudes<T>(larger_magnitudes<T>(top, bits.z), bits.w);
        if (pack < staged) fp8_stage[s * staged + pack] = bits;
      }
    }
  }

  float multipliers[kOutputs];
#pragma unroll
  for (int o = 0; o < kOutputs; ++o) {
    const RowScale found = row_scale(
        largest_magnitude<T>(reduce_in_block(largest[o], partial[o], [](uint32_t a, uint32_t b) {
          return larger_magnitudes<T>(a, b);
        })));
    float* scales = (o == 0 ? first : second).scales;
    if (threadIdx.x == 0 && scales != nullptr) scales[index] = found.scale;
    multipliers[o] = found.multiplier;
  }

  const auto write = [&](int s, int pack, uint4 bits) {
    if (s >= kFirst && second.values == nullptr) return;
    const int64_t segment =
        s < kFirst ? index * kFirst + s : index * (kSegments - kFirst) + s - kFirst;
    store_fp8((s < kFirst ? first : second).values + (segment * packs + pack) * N,
              widen(same_bits<Pack<T, N>>(bits)), multipliers[s >= kFirst]);
  };
  int pack = threadIdx.x;
#pragma unroll 2
  for (; pack < staged; pack += blockDim.x) {
#pragma unroll
    for (int s = 0; s < kSegments; ++s) write(s, pack, fp8_stage[s * staged + pack]);
  }
#pragma unroll 1
  for (; pack < packs; pack += blockDim.x) {
    const Segments<kSegments> made = row.make(row.load(pack));
#pragma unroll
    for (int s = 0; s < kSegments; ++s) write(s, pack, made.packs[s]);
  }
}

template <class Row>
void launch_fp8_rows(const typename Row::Arguments& args, int64_t width, Fp8Output first,
                     Fp8Output second, Stream stream) {
  constexpr int kBytes = Row::kSegments * sizeof(uint4);
  const int packs = static_cast<int>(width / kPackSize<typename Row::T>);
  const int staged =
      std::min(packs, std::min(kMaxStagedFp8Bytes, device_facts().shared_bytes_per_block) / kBytes);
  const unsigned threads =
      std::min(kMaxFp8Threads, ceil_div(packs, kFp8PacksPerThread * kWarpSize) * kWarpSize);
  launch(fp8_rows_kernel<Row>,
         {grid_extent(args.rows), threads, static_cast<size_t>(staged) * kBytes}, stream, args,
         first, second, packs, staged);
}

}  // namespace

void fp8_quantize_cuda(const Fp8Parts& parts, Fp8Output output, Stream stream) {
  const int64_t width = int64_t{parts.widths[0]} + parts.widths[1] + parts.widths[2];
  dispatch(parts.type,
           [&]<class T>() { launch_fp8_rows<CopiedRow<T>>(parts, width, output, {}, stream); });
}

void fp8_rms_norm_cuda(const NormForward& args, Fp8Output output, Stream stream) {
  launch_fp8_rows<RmsNormedRow>(args, args.width, output, {}, stream);
}

void fp8_gated_forward_cuda(const Gated& args, Fp8Output product, Fp8Output gate_up,
                            Stream stream) {
  dispatch_activation<Bfloat>(args.activation, [&]<class A>() {
    launch_fp8_rows<GatedRow<A>>(args, args.width, product, gate_up, stream);
  });
}

void fp8_gated_backward_cuda(const Fp8GatedBackward& args, Fp8Output grad_gate_up, Stream stream) {
  dispatch_activation<Bfloat>(args.activation, [&]<class A>() {
    launch_fp8_rows<GatedGradientRow<A>>(args, args.width, grad_gate_up, {}, stream);
  });
}

}  // namespace hotops::nn
