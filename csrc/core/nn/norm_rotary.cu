// Forward: one read and one write of q and k. Backward: two reads and one write, as it computes
// rstd again. A thread holds both values of each of its pairs, so only the norm's sums cross lanes.
#include "core/nn/norm_rotary.h"

#include <bit>

#include "core/common/column_sums.h"
#include "core/common/divisor.h"
#include "core/common/launch.cuh"
#include "core/common/pack.cuh"

namespace hotops::nn {
namespace {

constexpr int kHeadThreads = 256;

struct HeadGrid {
  Divisor heads[2];  // of q and of k
  Divisor table_rows;
  unsigned q_blocks;  // in the forward pass, where the later blocks take k
};

// A thread's columns of one head: a pack from each half.
template <int N>
struct Halves {
  Floats<N> low;
  Floats<N> high;
};

template <int N>
__device__ __forceinline__ bool holds_columns(int dim) {
  return 2 * N * threadIdx.x < dim;
}

template <int N, class T>
__device__ __forceinline__ Halves<N> load_halves(const T* head, int dim) {
  const T* low = head + N * threadIdx.x;
  if constexpr (sizeof(T) * N < kBufferAlignment) return {load<N>(low), load<N>(low + dim / 2)};
  return {load_any<N>(low), load_any<N>(low + dim / 2)};
}

template <int N>
__device__ __forceinline__ Halves<N> load_halves(ConstBuffer table, int64_t row, int dim) {
  Halves<N> values;
  with_typed_pointer<float>(table,
                            [&](auto* data) { values = load_halves<N>(data + row * dim, dim); });
  return values;
}

template <class T, int N>
__device__ __forceinline__ void store_halves(T* head, int dim, const Halves<N>& values) {
  store(head + N * threadIdx.x, values.low);
  store(head + N * threadIdx.x + dim / 2, values.high);
}

// The mean of a * b over the head. Every lane of the warp must call it.
template <int N>
__device__ __forceinline__ float head_mean(const Halves<N>& a, const Halves<N>& b, int dim) {
  float sum =
      sum_of(generate<N>([&](int i) { return a.low[i] * b.low[i] + a.high[i] * b.high[i]; }));
  for (int lanes = blockDim.x / 2; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
  return sum / dim;
}

template <class T>
__global__ void __launch_bounds__(kHeadThreads)
    norm_rotary_forward_kernel(const __grid_constant__ NormRotary args,
                               const __grid_constant__ HeadGrid grid) {
  constexpr int N = kPackSize<T>;
  const bool is_k = blockIdx.x >= grid.q_blocks;
  const NormedHeads& heads = is_k ? args.k : args.q;
  const int dim = args.dim;
  const int64_t head = int64_t{blockIdx.x - (is_k ? grid.q_blocks : 0)} * blockDim.y + threadIdx.y;
  const bool works = head < args.tokens * heads.count && holds_columns<N>(dim);
  Halves<N> x{}, weight, cos, sin;
  if (works) {
    x = load_halves<N>(static_cast<const T*>(heads.input) + head * dim, dim);
    const int64_t row = grid.table_rows.remainder(grid.heads[is_k].quotient(head));
    weight = load_halves<N>(heads.weight, 0, dim);
    cos = load_halves<N>(args.cos, row, dim);
    sin = load_halves<N>(args.sin, row, dim);
  }
  const float rstd = rsqrtf(head_mean(x, x, dim) + args.epsilon);
  if (!works) return;
  Halves<N> y;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float low = x.low[i] * rstd * (weight.low[i] + args.weight_offset);
    const float high = x.high[i] * rstd * (weight.high[i] + args.weight_offset);
    y.low[i] = low * cos.low[i] - high * sin.low[i];
    y.high[i] = high * cos.high[i] + low * sin.high[i];
  }
  store_halves(static_cast<T*>(heads.result) + head * dim, dim, y);
}

// Leaves the block's sum of each column in `partial`.
template <int N>
__device__ __forceinline__ void sum_over_block(const Halves<N>& sums, int dim, float* partial) {
  __shared__ float shared[kHeadThreads * 2 * N];
  __syncthreads();
  if (holds_columns<N>(dim)) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      shared[threadIdx.y * dim + N * threadIdx.x + i] = sums.low[i];
      shared[threadIdx.y * dim + N * threadIdx.x + i + dim / 2] = sums.high[i];
    }
  }
  __syncthreads();
  for (int column = threadIdx.y * blockDim.x + threadIdx.x; column < dim; column += kHeadThreads) {
    float total = 0.f;
    for (int row = 0; row < blockDim.y; ++row) total += shared[row * dim + column];
    partial[column] = total;
  }
}

// partials: [blocks, 2, dim], the weights' gradients over each block's heads.
template <class T>
__global__ void __launch_bounds__(kHeadThreads, 2)
    norm_rotary_backward_kernel(const __grid_constant__ NormRotary args,
                                const __grid_constant__ HeadGrid grid, float* partials) {
  constexpr int N = kPackSize<T>;
  const int dim = args.dim;
#pragma unroll 1
  for (int is_k = 0; is_k < 2; ++is_k) {
    const NormedHeads& heads = is_k ? args.k : args.q;
    const int64_t count = args.tokens * heads.count;
    Halves<N> grad_weight{};
    for (int64_t first = blockIdx.x * blockDim.y; first < count; first += gridDim.x * blockDim.y) {
      const int64_t head = first + threadIdx.y;
      const bool works = head < count && holds_columns<N>(dim);
      Halves<N> x{}, grad{};
      if (works) {
        x = load_halves<N>(static_cast<const T*>(heads.input) + head * dim, dim);
        const auto dy = load_halves<N>(static_cast<const T*>(heads.grad_output) + head * dim, dim);
        const int64_t row = grid.table_rows.remainder(grid.heads[is_k].quotient(head));
        const Halves<N> cos = load_halves<N>(args.cos, row, dim);
        const Halves<N> sin = load_halves<N>(args.sin, row, dim);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          grad.low[i] = dy.low[i] * cos.low[i] + dy.high[i] * sin.high[i];
          grad.high[i] = dy.high[i] * cos.high[i] - dy.low[i] * sin.low[i];
        }
      }
      const float rstd = rsqrtf(head_mean(x, x, dim) + args.epsilon);
      if (works) {
        const Halves<N> weight = load_halves<N>(heads.weight, 0, dim);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          grad_weight.low[i] += grad.low[i] * (x.low[i] *= rstd);
          grad_weight.high[i] += grad.high[i] * (x.high[i] *= rstd);
          grad.low[i] *= weight.low[i] + args.weight_offset;
          grad.high[i] *= weight.high[i] + args.weight_offset;
        }
      }
      const float along = head_mean(grad, x, dim);
      if (!works) continue;
      store_halves(
          static_cast<T*>(heads.result) + head * dim, dim,
          Halves<N>{generate<N>([&](int i) { return (grad.low[i] - x.low[i] * along) * rstd; }),
                    generate<N>([&](int i) { return (grad.high[i] - x.high[i] * along) * rstd; })});
    }
    if (heads.grad_weight.data == nullptr) continue;
    sum_over_block(grad_weight, dim, partials + (2 * blockIdx.x + is_k) * dim);
  }
}

template <class T>
dim3 head_block(int dim) {
  const unsigned lanes = std::bit_ceil<unsigned>(dim / (2 * kPackSize<T>));
  return {lanes, kHeadThreads / lanes};
}

HeadGrid head_grid(const NormRotary& args, unsigned q_blocks) {
  return {{Divisor(args.q.count), Divisor(args.k.count)}, Divisor(args.table_rows), q_blocks};
}

}  // namespace

void norm_rotary_forward_cuda(const NormRotary& args, Stream stream) {
  dispatch(args.type, [&]<class T>() {
    const dim3 block = head_block<T>(args.dim);
    const int64_t q_blocks = ceil_div<int64_t>(args.tokens * args.q.count, block.y);
    const int64_t k_blocks = ceil_div<int64_t>(args.tokens * args.k.count, block.y);
    launch(norm_rotary_forward_kernel<T>, {grid_extent(q_blocks + k_blocks), block}, stream, args,
           head_grid(args, q_blocks));
  });
}

void norm_rotary_backward_cuda(const NormRotary& args, const AllocateFloats& allocate,
                               Stream stream) {
  dispatch(args.type, [&]<class T>() {
    const auto kernel = norm_rotary_backward_kernel<T>;
    LaunchShape shape{1, head_block<T>(args.dim)};
    shape.grid.x = std::min<int64_t>(resident_blocks(reinterpret_cast<const void*>(kernel), shape),
                                     ceil_div<int64_t>(args.tokens * args.q.count, shape.block.y));
    const bool trains = args.q.grad_weight.data != nullptr || args.k.grad_weight.data != nullptr;
    float* partials = trains ? allocate(int64_t{shape.grid.x} * 2 * args.dim) : nullptr;
    launch(kernel, shape, stream, args, head_grid(args, 0), partials);
    if (!trains) return;
    sum_partials_cuda(partials, shape.grid.x, 2, args.dim, args.q.grad_weight, args.k.grad_weight,
                      stream);
  });
}

}  // namespace hotops::nn
