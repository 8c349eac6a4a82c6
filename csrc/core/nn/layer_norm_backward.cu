// Layer norm backward: reads the input and the gradient once and writes one gradient. The grid is
// persistent. A thread keeps the same columns in all of its rows, so their weights and parameter
// gradients stay in registers. Each block leaves one partial row, and a second kernel adds those.
#include <algorithm>
#include <numeric>

#include "core/common/row_team.cuh"
#include "core/nn/layer_norm.h"

namespace hotops::nn {
namespace {

constexpr int kPacks = 3;   // a thread's share of a row: more would spill registers
constexpr int kStages = 3;  // the row in work, and two on their way
#define kBlockThreads tuning("T_BBLOCK", 256)

// Over a row: the weighted gradient, and its product with the normalised input.
using RowSums = Floats<2>;

template <int N>
__device__ Floats<N> normalised(const Floats<N>& x, RowMoments moments) {
  return generate<N>([&](int i) { return (x[i] - moments.mean) * moments.inverse_deviation; });
}

template <int N>
__device__ void add_to_sums(RowSums& sums, const Floats<N>& dy, const Floats<N>& weight,
                            const Floats<N>& x_hat) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float weighted = dy[i] * weight[i];
    sums[0] += weighted;
    sums[1] += weighted * x_hat[i];
  }
}

// For rows wider than a cluster, or without clusters: an extra pass finds their sums.
template <class In, class Out>
__global__ void __launch_bounds__(kMaxTeamBlock)
    row_sums_kernel(LayerNormBackward args, RowLayout layout, RowSums* row_sums) {
  constexpr int N = kPackSize<In, Out>;
  const int width = layout.width;
  const auto* input = static_cast<const In*>(args.input.data);
  const auto* grad_output = static_cast<const Out*>(args.grad_output.data);
  const RowTeam<N> team(layout, input);
  const RowMoments moments = args.moments[team.row];
  RowSums sums{};
  team.for_each_pack(width, [&](PackPosition at) {
    add_to_sums(sums, load<N>(grad_output + team.offset, at.column, width),
                load_parameter<N, In>(args.weight, at.column, width, 1.f),
                normalised(load<N>(input + team.offset, at.column, width), moments));
  });
  sums = TeamReducer(1).reduce<Sum>(sums);
  if (team.leads) row_sums[team.row] = sums;
}

// Adds up the block's teams in order, and writes the columns of its slice.
template <int N>
__device__ void write_partial_row(const RowTeam<N>& team, const RowLayout& layout,
                                  const Floats<N> (&values)[kPacks], float* partial) {
  // Teams that share a block hold whole rows, each with its own overhang.
  auto* shared = reinterpret_cast<float*>(dynamic_shared_memory());
  const int team_columns = layout.packs_per_thread * blockDim.x * N;
  const int origin = layout.slices == 1 ? 0 : team.slice_begin;
  __syncthreads();
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    const int column = team.position(pack).column - origin;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (in_row(column + i, team_columns)) {
        shared[threadIdx.y * team_columns + column + i] = values[pack][i];
      }
    }
  }
  __syncthreads();
  for (int column = thread_in_block(); column < team_columns; column += block_threads()) {
    if (!in_row(origin + column, layout.width)) continue;
    float total = 0.f;
    for (int y = 0; y < blockDim.y; ++y) total += shared[y * team_columns + column];
    partial[origin + column] = total;
  }
}

template <class In, class Out>
__global__ void __launch_bounds__(kMaxTeamBlock, 1)
    layer_norm_backward_kernel(LayerNormBackward args, RowLayout layout, const RowSums* row_sums,
                               float* partials) {
  constexpr int N = kPackSize<In, Out>;
  const int width = layout.width;
  const auto* input = static_cast<const In*>(args.input.data);
  const auto* grad_output = static_cast<const Out*>(args.grad_output.data);
  const RowTeam<N> team(layout, input);
  const int row_step = gridDim.x / layout.slices * blockDim.y;
  auto* staged_x = reinterpret_cast<Pack<In, N>*>(dynamic_shared_memory());
  auto* staged_dy = reinterpret_cast<Pack<Out, N>*>(staged_x + kStages * team.staged_packs);

  const auto for_each_pack = [&](int64_t row, int stage, const auto& body) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const PackPosition at = team.position(pack);
      if (row < layout.rows && at.column < team.slice_end) {
        body(pack, at.column, stage * team.staged_packs + at.slot);
      }
    }
  };
  const auto prefetch = [&](int64_t row, int stage) {
    for_each_pack(row, stage, [&](int /*pack*/, int column, int slot) {
      copy_async(staged_x + slot, input + row * width, column, width);
      copy_async(staged_dy + slot, grad_output + row * width, column, width);
    });
    commit_copies();
  };

  for (int stage = 0; stage < kStages - 1; ++stage) prefetch(team.row + stage * row_step, stage);
  RowMoments next_moments = args.moments[team.row];
  TeamReducer reducer(layout.cluster);
  Floats<N> weight[kPacks], grad_weight[kPacks] = {}, grad_bias[kPacks] = {};
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    weight[pack] = load_parameter<N, In>(args.weight, team.position(pack).column, width, 1.f);
  }

  const float inverse_width = 1.f / static_cast<float>(width);
  int stage = 0;
  for (int64_t first = team.first_row_of_block; first < layout.rows; first += row_step) {
    const int64_t row = first + threadIdx.y;
    const RowMoments moments = next_moments;
    next_moments = args.moments[min(row + row_step, layout.rows - 1)];
    prefetch(row + (kStages - 1) * row_step, (stage == 0 ? kStages : stage) - 1);
    await_copies<kStages - 1>();

    RowSums sums{};
    for_each_pack(row, stage, [&](int pack, int column, int slot) {
      const auto dy = masked(widen(read_pack<Out, N>(staged_dy + slot)), column, width, 0.f);
      const auto x_hat =
          masked(normalised(widen(read_pack<In, N>(staged_x + slot)), moments), column, width, 0.f);
      add_to_sums(sums, dy, weight[pack], x_hat);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        grad_weight[pack][i] += dy[i] * x_hat[i];
        grad_bias[pack][i] += dy[i];
      }
    });
    sums = row_sums == nullptr ? reducer.reduce<Sum>(sums) : row_sums[min(row, layout.rows - 1)];

    const float mean_gradient = sums[0] * inverse_width;
    const float mean_product = sums[1] * inverse_width;
    In* grad_input = static_cast<In*>(args.grad_input.data) + row * width;
    for_each_pack(row, stage, [&](int pack, int column, int slot) {
      const auto dy = widen(read_pack<Out, N>(staged_dy + slot));
      const auto x_hat = normalised(widen(read_pack<In, N>(staged_x + slot)), moments);
      store(grad_input, column, width, generate<N>([&](int i) {
              // Rounded as in the sums, so that a constant gradient cancels exactly.
              const float weighted = __fmul_rn(dy[i], weight[pack][i]);
              return (weighted - mean_gradient - x_hat[i] * mean_product) *
                     moments.inverse_deviation;
            }));
    });
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }

  if (partials == nullptr) return;
  partials += int64_t{2} * (blockIdx.x / layout.slices) * width;
  write_partial_row(team, layout, grad_weight, partials);
  write_partial_row(team, layout, grad_bias, partials + width);
}

constexpr int kPartialLanes = 16;

// partials: [partial_rows, 2, width]. blockIdx.y picks the weight or the bias.
template <class In>
__global__ void sum_partials_kernel(const float* partials, int partial_rows, int64_t width,
                                    Buffer grad_weight, Buffer grad_bias) {
  __shared__ float totals[kPartialLanes][kWarpSize];
  const Buffer gradient = blockIdx.y == 0 ? grad_weight : grad_bias;
  if (gradient.data == nullptr) return;
  const int column = blockIdx.x * kWarpSize + threadIdx.x;
  float total = 0.f;
  if (column < width) {
#pragma unroll 8
    for (int row = threadIdx.y; row < partial_rows; row += kPartialLanes) {
      total += partials[(2 * row + blockIdx.y) * width + column];
    }
  }
  totals[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y != 0 || column >= width) return;
  for (int lane = 1; lane < kPartialLanes; ++lane) total += totals[lane][threadIdx.x];
  if (gradient.type == DType::kFloat32) {
    static_cast<float*>(gradient.data)[column] = total;
  } else {
    static_cast<In*>(gradient.data)[column] = static_cast<In>(total);
  }
}

RowPlan plan_persistent(const void* kernel, const RowWork& work) {
  const DeviceFacts device = device_facts();
  const int fitting = device.shared_bytes_per_block / (kPacks * work.staged_bytes_per_pack);
  const int max_threads =
      std::min(tuning("T_BMAX", kMaxTeamBlock), fitting / kWarpSize * kWarpSize);
  const int slices = ceil_div(work.packs(), kPacks * max_threads);
  RowPlan plan = plan_slices(work, slices, tuning("T_BPACKS", kPacks), max_threads,
                             std::min(kBlockThreads, max_threads));
  if (device.clusters && slices <= kMaxCluster) plan.shape.cluster = plan.layout.cluster = slices;

  // A team's rows must all overhang alike, or its columns would move.
  const int period =
      work.pack_size / std::gcd<int64_t>(work.width * plan.shape.block.y, work.pack_size);
  const int groups = std::max(1, resident_blocks(kernel, plan.shape) / slices / period) * period;
  plan.shape.grid.x = std::min<int64_t>(plan.shape.grid.x, int64_t{groups} * slices);
  return plan;
}

template <class In, class Out>
void launch_backward(const LayerNormBackward& args, const AllocateFloats& allocate, Stream stream) {
  constexpr int N = kPackSize<In, Out>;
  const auto kernel = layer_norm_backward_kernel<In, Out>;
  const RowWork work{args.rows, args.width, N, kStages * N * (sizeof(In) + sizeof(Out))};
  const RowPlan plan = plan_persistent(reinterpret_cast<const void*>(kernel), work);

  RowSums* row_sums = nullptr;
  if (plan.layout.cluster != plan.layout.slices) {
    row_sums = reinterpret_cast<RowSums*>(allocate(2 * args.rows));
    const RowPlan whole_rows = plan_streaming(work);
    launch(row_sums_kernel<In, Out>, whole_rows.shape, stream, args, whole_rows.layout, row_sums);
  }

  const bool has_parameters = args.grad_weight.data != nullptr || args.grad_bias.data != nullptr;
  const int partial_rows = plan.shape.grid.x / plan.layout.slices;
  float* partials = has_parameters ? allocate(2 * partial_rows * args.width) : nullptr;
  launch(kernel, plan.shape, stream, args, plan.layout, row_sums, partials);
  if (has_parameters) {
    const dim3 grid(ceil_div<int64_t>(args.width, kWarpSize), 2);
    launch(sum_partials_kernel<In>, {grid, dim3(kWarpSize, kPartialLanes)}, stream, partials,
           partial_rows, args.width, args.grad_weight, args.grad_bias);
  }
}

}  // namespace

void layer_norm_backward_cuda(const LayerNormBackward& args, const AllocateFloats& allocate,
                              Stream stream) {
  dispatch<Conversion::kWidenOrNarrow>(
      args.input.type, args.grad_output.type,
      [&]<class In, class Out>() { launch_backward<In, Out>(args, allocate, stream); });
}

}  // namespace hotops::nn
