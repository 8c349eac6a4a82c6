// Rotary embedding of q and k: one read and one write of each. A thread takes two packs of a few of
// one token's heads, so that it loads their cosines and sines once.
#include "core/nn/rotary.h"

#include "core/common/launch.cuh"
#include "core/common/parameter.cuh"

namespace hotops::nn {
namespace {

constexpr int kThreads = 128;
constexpr int kHeadsPerThread = 2;

// A token takes units * lanes threads.
struct Grid {
  unsigned units;  // pairs of packs in a head
  unsigned lanes;  // a thread's heads are this far apart
};

template <int N, class T>
__device__ Floats<N> load_table(const T* values) {
  if constexpr (N == 1) {
    return load<1>(values);
  } else {
    return PackReader<false>::load<N>(values, 0, 0.f);
  }
}

template <class T, class Table, int N, bool kInterleaved>
__global__ void __launch_bounds__(kThreads)
    rotary_kernel(const __grid_constant__ Rotary args, Grid grid) {
  const uint64_t thread = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const uint64_t token = thread / (grid.units * grid.lanes);
  if (token >= args.batch * args.length) return;
  const unsigned in_token = thread - token * (grid.units * grid.lanes);
  const int lane = in_token / grid.units;
  const int unit = in_token - lane * grid.units;
  const int64_t sequence = token / static_cast<uint64_t>(args.length);
  const int64_t position = token - sequence * args.length;
  const auto offset = [&](const HeadStrides& strides, int head) {
    return sequence * strides.batch + head * strides.head + position * strides.token;
  };

  // Whole packs of neighbouring pairs may lie anywhere, and coalesce best half a width apart.
  const bool rotates = 2 * unit * N < args.width;
  const bool adjacent = !rotates || (kInterleaved && N == 1);
  const int first = adjacent ? 2 * unit * N : unit * N;
  const int columns[2] = {first, first + (adjacent ? N : args.width / 2)};

  Pack<T, N> packs[kHeadsPerThread][2];
  const auto for_each_head = [&](const auto& body) {
#pragma unroll
    for (int i = 0; i < kHeadsPerThread; ++i) {
      const int head = lane + i * grid.lanes;
      const bool is_q = head < args.q.count;
      if (head < args.q.count + args.k.count) {
        body(is_q ? args.q : args.k, is_q ? head : head - args.q.count, packs[i]);
      }
    }
  };
  for_each_head([&](const RotatedHeads& heads, int head, Pack<T, N>* pair) {
    const T* input = static_cast<const T*>(heads.input) + offset(heads.input_strides, head);
    pair[0] = read_pack<N>(input + columns[0]);
    if (columns[1] < args.dim) pair[1] = read_pack<N>(input + columns[1]);
  });

  Floats<N> cos[2];
  Floats<N> sin[2];
  if (rotates) {
    const int64_t row = offset(args.table_strides, 0);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      cos[side] = load_table<N>(static_cast<const Table*>(args.cos.data) + row + columns[side]);
      sin[side] = load_table<N>(static_cast<const Table*>(args.sin.data) + row + columns[side]);
    }
  }

  for_each_head([&](const RotatedHeads& heads, int head, Pack<T, N>* pair) {
    if (rotates) {
      const Floats<N> x[2] = {widen(pair[0]), widen(pair[1])};
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        pair[side] = narrow<T>(generate<N>([&](int i) {
          constexpr bool kInPack = kInterleaved && N > 1;
          const int other_side = kInPack ? side : 1 - side;
          const int other = kInPack ? i ^ 1 : i;
          const bool leads = (kInPack ? i % 2 : side) == 0;
          const float sine = args.transposed ? -sin[other_side][other] : sin[side][i];
          return x[side][i] * cos[side][i] + x[other_side][other] * (leads ? -sine : sine);
        }));
      }
    }
    T* output = static_cast<T*>(heads.output) + offset(heads.output_strides, head);
    write_pack(output + columns[0], pair[0]);
    if (columns[1] < args.dim) write_pack(output + columns[1], pair[1]);
  });
}

bool moves_in_packs(const Rotary& args, int pack_size) {
  const auto is_aligned = [&](const void* data, const HeadStrides& strides) {
    return reinterpret_cast<uintptr_t>(data) % kBufferAlignment == 0 &&
           (strides.batch | strides.head | strides.token) % pack_size == 0;
  };
  const auto are_aligned = [&](const RotatedHeads& heads) {
    return is_aligned(heads.input, heads.input_strides) &&
           is_aligned(heads.output, heads.output_strides);
  };
  return (args.dim | args.width / 2) % pack_size == 0 && are_aligned(args.q) &&
         are_aligned(args.k) && is_aligned(args.cos.data, args.table_strides) &&
         is_aligned(args.sin.data, args.table_strides);
}

template <class T, class Table, int N>
void launch_rotary(const Rotary& args, Stream stream) {
  const Grid grid{static_cast<unsigned>(ceil_div(args.dim, 2 * N)),
                  static_cast<unsigned>(ceil_div(args.q.count + args.k.count, kHeadsPerThread))};
  const int64_t threads = args.batch * args.length * grid.units * grid.lanes;
  launch(args.interleaved ? rotary_kernel<T, Table, N, true> : rotary_kernel<T, Table, N, false>,
         {grid_extent(ceil_div<int64_t>(threads, kThreads)), kThreads}, stream, args, grid);
}

}  // namespace

void rotary_cuda(const Rotary& args, Stream stream) {
  dispatch<Conversion::kWiden>(args.type, args.cos.type, [&]<class T, class Table>() {
    constexpr int N = kPackSize<T>;
    moves_in_packs(args, N) ? launch_rotary<T, Table, N>(args, stream)
                            : launch_rotary<T, Table, 1>(args, stream);
  });
}

}  // namespace hotops::nn
