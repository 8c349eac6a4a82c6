// Quantises rows to FP8 as they are made, with a block for each row. The row waits in shared memory
// until its largest value is known, so each input is read once and only the FP8 bytes are written.
#include <cuda_fp8.h>

#include "core/common/launch.cuh"
#include "core/common/pack.cuh"
#include "core/nn/activations.cuh"
#include "core/nn/fp8.h"
#include "core/nn/fp8_sources.cuh"

namespace hotops::nn {
namespace {

constexpr int kFp8PacksPerThread = 4;
// Two blocks of this size share a multiprocessor. The rest of a longer row is made twice.
constexpr int kMaxStagedFp8Bytes = 108 * 1024;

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
  if constexpr (requires { row.is_unchanged; }) {
    if (row.is_unchanged) return;
  }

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
    const int64_t offset = (segment * packs + pack) * N;
    const auto values = same_bits<Pack<T, N>>(bits);
    store_fp8((s < kFirst ? first : second).values + offset, widen(values),
              multipliers[s >= kFirst]);
    if (s < kFirst && first.unquantized != nullptr) {
      write_pack(static_cast<T*>(first.unquantized) + offset, values);
    }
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

template <template <class> class Row, class Parts>
void launch_parts(const Parts& parts, Fp8Output output, Stream stream) {
  const int64_t width = int64_t{parts.widths[0]} + parts.widths[1] + parts.widths[2];
  dispatch(parts.type,
           [&]<class T>() { launch_fp8_rows<Row<T>>(parts, width, output, {}, stream); });
}

}  // namespace

void fp8_quantize_cuda(const Fp8Parts& parts, Fp8Output output, Stream stream) {
  launch_parts<CopiedRow>(parts, output, stream);
}

void fp8_quantize_changed_cuda(const Fp8ChangedRows& args, Fp8Output output, Stream stream) {
  launch_parts<FingerprintedRow>(args, output, stream);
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

void fp8_gated_backward_cuda(const Fp8GatedBackward& args, Fp8Output grad_gate_up,
                             Fp8Output product, Stream stream) {
  dispatch_activation<Bfloat>(args.activation, [&]<class A>() {
    launch_fp8_rows<Fp8GatedGradientRow<A>>(args, args.width, grad_gate_up, product, stream);
  });
}

void fp8_gated_backward_cuda(const Gated& args, const void* grad_output, Fp8Output grad_gate_up,
                             Stream stream) {
  dispatch_activation<Bfloat>(args.activation, [&]<class A>() {
    launch_fp8_rows<GatedGradientRow<A>>({args, grad_output}, args.width, grad_gate_up, {}, stream);
  });
}

}  // namespace hotops::nn
