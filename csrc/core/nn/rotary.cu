// RoPE on q and k: one read and one write of each. A thread writes one pack. It also reads the pack
// that holds its values' partners, which a neighbouring thread has brought into the cache.
#include "core/nn/rotary.h"

#include "core/common/divisor.h"
#include "core/common/launch.cuh"
#include "core/common/pack.cuh"

namespace hotops::nn {
namespace {

constexpr int kRotaryThreads = 256;
constexpr int64_t kMostWidePacks = int64_t{1} << 31;

struct RotaryGrid {
  Divisor packs;  // in a head
  Divisor heads;  // of q and k together
  Divisor length;
};

template <class T, class Table, int N, bool kInterleaved>
__global__ void __launch_bounds__(kRotaryThreads)
    rotary_kernel(const __grid_constant__ Rotary args, RotaryGrid grid) {
  // Finding a pack with 64-bit indices delays its load enough to cost 3%.
  using Index = std::conditional_t<N == 1, uint64_t, uint32_t>;
  const auto divide = [](Index index, const Divisor& by) -> Index {
    return N == 1 ? by.quotient(index) : by.narrow_quotient(index);
  };
  const Index pack = Index{blockIdx.x} * kRotaryThreads + threadIdx.x;
  const Index row = divide(pack, grid.packs);
  const Index token = divide(row, grid.heads);
  const Index sequence = divide(token, grid.length);
  if (sequence >= args.batch) return;
  const Index position = token - sequence * args.length;
  const int column = pack * N - row * args.dim;
  uint32_t head = row - token * (args.q.count + args.k.count);
  const RotatedHeads& heads = head < args.q.count ? args.q : args.k;
  if (head >= args.q.count) head -= args.q.count;
  const auto offset = [&](const HeadStrides& strides) {
    return sequence * strides.batch + head * strides.head + position * strides.token;
  };
  const T* input = static_cast<const T*>(heads.input) + offset(heads.input_strides);
  T* output = static_cast<T*>(heads.output) + offset(heads.output_strides) + column;
  if (column >= args.width) return write_pack(output, read_pack<N>(input + column));

  constexpr bool kPairsInPack = kInterleaved && N > 1;
  const bool leads = kInterleaved ? column % 2 == 0 : 2 * column < args.width;
  const int distance = kPairsInPack ? 0 : (kInterleaved ? 1 : args.width / 2);
  const int partner = column + (leads ? distance : -distance);
  const int64_t table_row =
      sequence * args.table_strides.batch + position * args.table_strides.token;
  const auto table = [&](ConstBuffer values, int at) {
    return load_any<N>(static_cast<const Table*>(values.data) + table_row + at);
  };
  const Floats<N> x = load<N>(input + column);
  const Floats<N> others = kPairsInPack ? x : load<N>(input + partner);
  const Floats<N> cos = table(args.cos, column);
  const Floats<N> sin = table(args.sin, args.transposed ? partner : column);
  const float sign = leads == args.transposed ? 1.f : -1.f;
  store(output, generate<N>([&](int i) {
          if constexpr (!kPairsInPack) return x[i] * cos[i] + others[i] * sin[i] * sign;
          const int other = kPairsInPack ? i ^ 1 : i;
          const float sine = args.transposed ? sin[other] : sin[i];
          return x[i] * cos[i] + others[other] * sine * (i % 2 == 0 ? sign : -sign);
        }));
}

int64_t count_packs(const Rotary& args, int pack_size) {
  return args.batch * args.length * (args.q.count + args.k.count) * (args.dim / pack_size);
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
         is_aligned(args.sin.data, args.table_strides) &&
         count_packs(args, pack_size) <= kMostWidePacks;
}

template <class T, class Table, int N>
void launch_rotary(const Rotary& args, Stream stream) {
  const int heads = args.q.count + args.k.count;
  launch(args.interleaved ? rotary_kernel<T, Table, N, true> : rotary_kernel<T, Table, N, false>,
         {grid_extent(ceil_div<int64_t>(count_packs(args, N), kRotaryThreads)), kRotaryThreads},
         stream, args, RotaryGrid{Divisor(args.dim / N), Divisor(heads), Divisor(args.length)});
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
