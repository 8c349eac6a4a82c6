// A norm's backward pass reads the input and the gradient once and writes one gradient. The grid is
// persistent. A thread keeps the same columns in all of its rows, so their weights and parameter
// gradients stay in registers. Each block leaves one partial row, and a second kernel adds those.
#include <algorithm>
#include <numeric>

#include "core/common/column_sums.h"
#include "core/common/thread_group.cuh"
#include "core/nn/norm.h"
#include "core/nn/norm_gradient.cuh"

namespace hotops::nn {
namespace {

// A thread takes two packs of a row, or four in a block of half the size: more would spill
// registers.
constexpr int kBlockPacks = 2 * kMaxGroupBlock;
constexpr int kStages = 3;  // the current row, and two being prefetched
// Rows that share a block wait for each other at its barrier, so few do.
constexpr int kBlockThreads = 128;
// Ragged rows wait longer at barriers, so they do better with two blocks on a multiprocessor.
constexpr int kRaggedSliceThreads = 256;

template <class In, class Out>
constexpr bool kIsAll16Bit = sizeof(In) == 2 && sizeof(Out) == 2;

// For rows wider than a cluster, or without clusters: an extra pass finds their sums.
template <class In, class Out>
__global__ void __launch_bounds__(kMaxGroupBlock)
    row_sums_kernel(NormBackward args, RowLayout layout, RowSums* row_sums) {
  const ThreadGroup group(layout);
  const In* input = static_cast<const In*>(args.input.data) + group.offset;
  const Out* grad_output = static_cast<const Out*>(args.grad_output.data) + group.offset;
  const RowSpan<kPackSize<In, Out>> span(layout, group, input, layout.width);
  const RowMoments moments = args.moments[group.row];
  RowSums sums{};
  span.for_each([&]<int M>(Position<M> at) {
    Columns<M> columns;
    columns.template load_weight<In>(args, at.column);
    columns.add(load<M>(grad_output + at.column), load<M>(input + at.column), moments, sums);
  });
  sums = RowReducer(1).reduce<Sum>(sums);
  if (group.is_leader()) row_sums[group.row] = sums;
}

// Adds the block's groups, in their order, over columns [begin, end). Shared memory also turns the
// threads' packs, which may be unaligned in `partial`, into coalesced stores.
// write(row) stores a thread's columns.
template <class Write>
__device__ void write_partial_row(int begin, int end, int groups, float* partial,
                                  const Write& write) {
  float* shared = reinterpret_cast<float*>(dynamic_shared_memory()) - begin;
  __syncthreads();
  write(shared + threadIdx.y * (end - begin));
  __syncthreads();
  for (int column = begin + thread_in_block(); column < end; column += block_threads()) {
    float total = shared[column];
    for (int y = 1; y < groups; ++y) total += shared[y * (end - begin) + column];
    partial[column] = total;
  }
}

// The scalars that a thread needs for a row. They are prefetched with it, because an ordinary load
// would queue behind the copies of the next rows.
struct RowScalars {
  RowMoments moments;
  uint32_t x;  // the words that hold its value at an end of the row
  uint32_t dy;
};

// With kAdds, there is a `grad_sum`, a `grad_residual` or both.
template <class In, class Out, bool kAdds, int kPacks>
__global__ void __launch_bounds__(kBlockPacks / kPacks, 1)
    norm_backward_kernel(NormBackward args, RowLayout layout, const RowSums* row_sums,
                         float* partials) {
  constexpr int N = kPackSize<In, Out>;
  // Instructions limit 16-bit rows on the fastest memory. Where the registers allow it, a row's
  // terms stay in them during its reduction. Otherwise they are computed again.
  constexpr bool kKeepsTerms = kIsAll16Bit<In, Out> && (!kAdds || kPacks > 2);
  const int width = layout.width;
  const ThreadGroup group(layout);
  const auto* input = static_cast<const In*>(args.input.data);
  const auto* grad_output = static_cast<const Out*>(args.grad_output.data);
  const auto* grad_sum = static_cast<const In*>(args.grad_sum.data);
  const bool has_grad_sum = kAdds && grad_sum != nullptr;
  const RowSpan<N> span(layout, group, input + group.offset, width);
  const int row_step = gridDim.x / layout.slices * blockDim.y;
  const int matrix_bytes = staged_bytes(layout);
  constexpr int kMatrices = kAdds ? 3 : 2;
  const int stage_bytes = kMatrices * matrix_bytes + block_threads() * kSlotBytes;
  const auto x_slot = [&](auto at, int stage) { return at.slot + stage * stage_bytes; };
  const auto scalars_slot = [&](int stage) {
    return x_slot(span.pack(0), stage) + kMatrices * matrix_bytes;
  };

  Columns<N> pack_columns[kPacks];
  Columns<1> edge_columns;
  const auto for_each = [&](const auto& body) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (span.has(span.pack(pack))) body(span.pack(pack), pack_columns[pack]);
    }
    if (span.has_edge()) body(span.edge(), edge_columns);
  };

  const int x_edge =
      offsetof(RowScalars, x) + offset_in_word(input + group.offset + span.edge().column);
  const int dy_edge =
      offsetof(RowScalars, dy) + offset_in_word(grad_output + group.offset + span.edge().column);

  // `ahead` and `moments` point at the next row to prefetch.
  const int64_t step = int64_t{row_step} * width;
  int64_t ahead = group.offset;
  const RowMoments* moments = args.moments + group.row;
  const auto prefetch = [&](bool exists, int stage) {
    if (exists) {
      copy_value_async(scalars_slot(stage), moments);
      for_each([&]<int M>(Position<M> at, Columns<M>& /*columns*/) {
        if constexpr (M == 1) {
          const bool is_last = moments == args.moments + layout.rows - 1;
          copy_value_async(scalars_slot(stage) + offsetof(RowScalars, x), input + ahead + at.column,
                           is_last);
          copy_value_async(scalars_slot(stage) + offsetof(RowScalars, dy),
                           grad_output + ahead + at.column, is_last);
        } else {
          copy_async<N>(x_slot(at, stage), input + ahead + at.column);
          copy_async<N>(x_slot(at, stage) + matrix_bytes, grad_output + ahead + at.column);
          if (has_grad_sum) {
            copy_async<N>(x_slot(at, stage) + 2 * matrix_bytes, grad_sum + ahead + at.column);
          }
        }
      });
    }
    commit_copies();
    ahead += step;
    moments += row_step;
  };

  const int rounds = ceil_div<int64_t>(layout.rows - group.first_row_of_block, row_step);
  const int rows = group.active ? ceil_div<int64_t>(layout.rows - group.row, row_step) : 0;
  for (int stage = 0; stage < kStages - 1; ++stage) prefetch(stage < rows, stage);
  for_each([&](auto at, auto& columns) { columns.template load_weight<In>(args, at.column); });
  RowReducer reducer(layout.cluster);

  const float inverse_width = 1.f / static_cast<float>(width);
  int64_t offset = group.offset;
  for (int round = 0, stage = 0; round < rounds; ++round) {
    Floats<1> edge_grad_sum{};
    if (has_grad_sum && span.has_edge() && round < rows) {
      edge_grad_sum = load<1>(grad_sum + offset + span.edge().column);
    }
    prefetch(round + kStages - 1 < rows, (stage == 0 ? kStages : stage) - 1);
    await_copies<kStages - 1>();
    const uint32_t scalars = scalars_slot(stage);
    const RowMoments row_moments = read_slot<1, RowMoments>(scalars)[0];

    const auto dy_at = [&]<int M>(Position<M> at) {
      return widen(
          read_slot<M, Out>(M == 1 ? scalars + dy_edge : x_slot(at, stage) + matrix_bytes));
    };
    const auto x_at = [&]<int M>(Position<M> at) {
      return widen(read_slot<M, In>(M == 1 ? scalars + x_edge : x_slot(at, stage)));
    };
    RowTerms<N> pack_terms[kPacks];
    RowTerms<1> edge_terms;
    const auto for_each_of_row = [&](const auto& body) {
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const Position<N> at = span.pack(pack);
        if (round < rows && span.has(at)) body(at, pack_columns[pack], pack_terms[pack]);
      }
      if (round < rows && span.has_edge()) body(span.edge(), edge_columns, edge_terms);
    };
    RowSums sums{};
    for_each_of_row([&](auto at, auto& columns, auto& terms) {
      terms = columns.add(dy_at(at), x_at(at), row_moments, sums);
    });
    sums = row_sums == nullptr ? reducer.reduce<Sum>(sums)
                               : row_sums[group.row + int64_t{round} * row_step];

    const RowSums means{args.subtract_mean ? sums[0] * inverse_width : 0.f,
                        sums[1] * inverse_width};
    for_each_of_row([&]<int M>(Position<M> at, const Columns<M>& columns, RowTerms<M>& terms) {
      if constexpr (!kKeepsTerms) terms = columns.terms_of(dy_at(at), x_at(at), row_moments.mean);
      Floats<M> gradient = terms.grad_input(row_moments.rstd, means);
      if (has_grad_sum) {
        Floats<M> more;
        if constexpr (M == 1) {
          more = edge_grad_sum;
        } else {
          more = widen(read_slot<N, In>(x_slot(at, stage) + 2 * matrix_bytes));
        }
        gradient = generate<M>([&](int i) { return gradient[i] + more[i]; });
      }
      const auto write = [&](auto* matrix) { store(matrix + offset + at.column, gradient); };
      write(static_cast<In*>(args.grad_input.data));
      if (kAdds && args.grad_residual.data != nullptr)
        with_typed_pointer<In>(args.grad_residual, write);
    });
    stage = stage == kStages - 1 ? 0 : stage + 1;
    offset += step;
  }

  if (partials == nullptr) return;
  // When a row is cut into slices, a block has one thread group. The sums for the row's unaligned
  // first and last values then skip shared memory.
  const bool sliced = layout.slices > 1;
  const int groups = min(int64_t{blockDim.y}, layout.rows - group.first_row_of_block);
  const int begin = sliced ? span.pack(0).column - static_cast<int>(threadIdx.x) * N : 0;
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    if ((which == 0 ? args.grad_weight : args.grad_bias).data == nullptr) continue;
    float* partial = partials + (int64_t{2} * (blockIdx.x / layout.slices) + which) * width;
    write_partial_row(begin, sliced ? span.end() : width, groups, partial, [&](float* shared) {
      for_each([&]<int M>(Position<M> at, Columns<M>& columns) {
        float* values = M == 1 && sliced ? partial : shared;
#pragma unroll
        for (int i = 0; i < M; ++i) values[at.column + i] = columns.gradients[which][i];
      });
    });
  }
}

// How many clusters to launch: a multiple of `period` that nearly fills as few waves of `resident`
// clusters as possible. More would cost time, since each writes a partial row.
int filling_clusters(int resident, int period) {
  constexpr int kMostWaves = 4;
  int places = resident;
  while (8 * (places % period) > places && places < kMostWaves * resident) places += resident;
  return std::max(1, places / period) * period;
}

// A kernel that `needs_warps` is limited by its instructions' latency, and not by the memory.
RowPlan plan_persistent(const void* kernel, const RowWork& work, int packs, bool needs_warps) {
  const DeviceFacts device = device_facts();
  const int fitting =
      device.shared_bytes_per_block / ((packs * work.slots_per_pack + kStages) * kSlotBytes);
  const bool small_slices = work.width % work.pack_size != 0 &&
                            work.packs() <= packs * kRaggedSliceThreads * device.cluster;
  const int max_threads = std::min(small_slices ? kRaggedSliceThreads : kBlockPacks / packs,
                                   fitting / kWarpSize * kWarpSize);
  const auto plan_for = [&](int slices) {
    RowPlan plan =
        plan_slices(work, slices, packs, max_threads, std::min(kBlockThreads, max_threads));
    plan.shape.shared_bytes +=
        kStages * plan.shape.block.x * plan.shape.block.y * sizeof(RowScalars);
    if (slices <= std::min(device.cluster, kMaxGroupThreads / max_threads)) {
      plan.shape.cluster = plan.layout.cluster = slices;
    }
    return plan;
  };
  RowPlan plan = plan_for(ceil_div(work.packs(), packs * max_threads));
  // Blocks of an awkward size leave registers unused. Halves of a row may fill them better.
  if (needs_warps && plan.layout.slices == 1 && plan.shape.block.x > kBlockThreads &&
      device.cluster > 1) {
    const RowPlan halves = plan_for(2);
    if (5 * resident_blocks(kernel, halves.shape) / 2 > 6 * resident_blocks(kernel, plan.shape))
      plan = halves;
  }
  const int slices = plan.layout.slices;

  // A group's rows must all be equally aligned, or its columns would move.
  const int period =
      work.pack_size / std::gcd<int64_t>(work.width * plan.shape.block.y, work.pack_size);
  const int clusters = filling_clusters(resident_blocks(kernel, plan.shape) / slices, period);
  plan.shape.grid.x = std::min<int64_t>(plan.shape.grid.x, int64_t{clusters} * slices);
  return plan;
}

template <class In, class Out>
void launch_backward(const NormBackward& args, const AllocateFloats& allocate, Stream stream) {
  constexpr int N = kPackSize<In, Out>;
  const bool adds = args.grad_sum.data != nullptr || args.grad_residual.data != nullptr;
  const RowWork work{args.rows, args.width, N, (adds ? 3 : 2) * kStages};
  auto kernel =
      adds ? norm_backward_kernel<In, Out, true, 2> : norm_backward_kernel<In, Out, false, 2>;
  int packs = 2;
  if constexpr (kIsAll16Bit<In, Out>) {
    // With four packs a thread, such a row fits in a warp, whose reduction needs no barrier.
    if (work.packs() > 2 * kWarpSize && work.packs() <= 4 * kWarpSize) {
      kernel =
          adds ? norm_backward_kernel<In, Out, true, 4> : norm_backward_kernel<In, Out, false, 4>;
      packs = 4;
    }
  }
  const RowPlan plan =
      plan_persistent(reinterpret_cast<const void*>(kernel), work, packs, kIsAll16Bit<In, Out>);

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
    sum_partials_cuda(partials, partial_rows, 2, args.width, args.grad_weight, args.grad_bias,
                      stream);
  }
}

}  // namespace

void norm_backward_cuda(const NormBackward& args, const AllocateFloats& allocate, Stream stream) {
  dispatch<Conversion::kWidenOrNarrow>(
      args.input.type, args.grad_output.type,
      [&]<class In, class Out>() { launch_backward<In, Out>(args, allocate, stream); });
}

}  // namespace hotops::nn
