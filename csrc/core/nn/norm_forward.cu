// A norm's forward pass: each row is read once, kept on chip between passes, and written once.
#include "core/common/parameter.cuh"
#include "core/common/thread_group.cuh"
#include "core/nn/norm.h"

namespace hotops::nn {
namespace {

// Caps the registers: the more rows a multiprocessor holds, the more loads are in flight.
#if __CUDA_ARCH__ >= 800
constexpr int kMinBlocks = 3;
#else
constexpr int kMinBlocks = 2;
#endif
constexpr int kPacksPerThread = 4;
// In bytes. For longer rows, staging the residual too would leave too few rows in shared memory.
constexpr int64_t kLongestStagedResidual = 288 * 1024;

template <class In, class Out, class Parameter, bool kStaged>
__global__ void __launch_bounds__(kMaxGroupBlock, kMinBlocks)
    norm_forward_kernel(NormForward args, RowLayout layout, float inverse_width,
                        bool stages_residual) {
  constexpr int N = kPackSize<In, Out>;
  const ThreadGroup group(layout);
  const In* input = static_cast<const In*>(args.input.data) + group.offset;
  const RowSpan<N> span(layout, group, input, layout.width);
  RowReader<In, N, kStaged> row(span, input);
  RowReducer reducer(layout.cluster);
  if (args.residual.data != nullptr) {
    with_typed_pointer<In>(args.residual, [&]<class T>(const T* matrix) {
      const auto add = [&](const auto& residual) {
        await_copies<0>();
        row.replace(span, static_cast<In*>(args.sum.data) + group.offset,
                    [&]<int M>(Position<M> at) {
                      const Floats<M> x = row[at];
                      const Floats<M> y = residual[at];
                      return generate<M>([&](int i) { return x[i] + y[i]; });
                    });
      };
      if (kStaged && stages_residual) {
        return add(RowReader<T, N, true>(span, matrix + group.offset, staged_bytes(layout)));
      }
      add(RowReader<T, N, false>(span, matrix + group.offset));
    });
  }
  await_copies<0>();

  float rough_mean = 0.f;
  // With 16-bit values, instructions limit this kernel on the fastest memory, so the mean of each
  // thread's first pack stands in. Its squared error is below `packs_per_thread` variances, which
  // the correction below removes at the cost of a few of float32's bits.
  const bool samples =
      sizeof(In) == 2 && sizeof(Out) == 2 && layout.slices == 1 && layout.packs_per_thread > 1;
  if (args.subtract_mean && samples) {
    const float total = span.has(span.pack(0)) ? sum_of(row[span.pack(0)]) : 0.f;
    rough_mean = __fdividef(reducer.reduce<Sum>(total), blockDim.x * N);
  } else if (args.subtract_mean) {
    float total = 0.f;
    span.for_each([&](auto at) { total += sum_of(row[at]); });
    rough_mean = reducer.reduce<Sum>(total) * inverse_width;
  }

  // The mean of the deviations is the first pass's error. Correcting for it matters when
  // the values have a large offset.
  Floats<2> powers{};
  span.for_each([&]<int M>(Position<M> at) {
    const Floats<M> x = row[at];
#pragma unroll
    for (int i = 0; i < M; ++i) {
      const float deviation = x[i] - rough_mean;
      powers[0] += deviation;
      powers[1] += deviation * deviation;
    }
  });
  powers = reducer.reduce<Sum>(powers);
  const float correction = args.subtract_mean ? powers[0] * inverse_width : 0.f;
  const float variance = powers[1] * inverse_width - correction * correction;
  const float rstd = rsqrtf((variance < 0.f ? 0.f : variance) + args.epsilon);
  if (group.is_leader() && args.moments != nullptr) {
    args.moments[group.row] = {rough_mean + correction, rstd};
  }

  const float shift = -correction * rstd;
  Out* output = static_cast<Out*>(args.output.data) + group.offset;
  const auto write = [&]<int M>(auto reader, Position<M> at) {
    const auto parameter = [&](ConstBuffer vector, float absent) {
      return reader.template load<M>(static_cast<const Parameter*>(vector.data), at.column, absent);
    };
    const Floats<M> weight = parameter(args.weight, 1.f);
    const Floats<M> bias = parameter(args.bias, 0.f);
    const Floats<M> x = row[at];
    store(output + at.column, generate<M>([&](int i) {
            return ((x[i] - rough_mean) * rstd + shift) * (weight[i] + args.weight_offset) +
                   bias[i];
          }));
  };
  if (layout.width % N == 0) {
    return span.for_each_pack([&](auto at) { write(PackReader<false>{}, at); });
  }
  // Rows that share a warp have different alignments, so vector loads would diverge. Use scalar
  // loads.
  if (layout.packs_per_thread == 1) {
    return span.for_each([&](auto at) { write(ScalarReader{}, at); });
  }
  Position<N> at = span.pack(0);
  const int end = min(span.end(), (layout.width & -N) - N);
  with_shifted_reader<N, Parameter>(at.column, [&](auto reader) {
#pragma unroll 1
    for (; at.column < end; at = span.after(at, 1)) write(reader, at);
  });
  // A shifted read of the row's last pack could pass the parameters' end.
  if (span.has(at)) write(ScalarReader{}, at);
  if (span.has_edge()) write(ScalarReader{}, span.edge());
}

template <class In, class Out, class Parameter>
void launch_forward(const NormForward& args, Stream stream) {
  const bool stages_residual =
      args.residual.data != nullptr && args.width * int{sizeof(In)} <= kLongestStagedResidual;
  const int matrices = stages_residual ? 2 : 1;
  const RowWork work{args.rows, args.width, kPackSize<In, Out>, matrices};
  // A narrow row does better with more threads, the more so with a residual.
  int packs_per_thread = std::clamp(work.packs() / 8, 2, kPacksPerThread) / matrices;
  // An unaligned row gets a whole or half warp if it has enough packs, so that few alignments share
  // a warp.
  if (work.width % work.pack_size != 0 && work.packs() >= kWarpSize) {
    const int packs = work.packs() >= 2 * kWarpSize ? work.packs() / kWarpSize
                                                    : ceil_div(work.packs(), kWarpSize / 2);
    packs_per_thread = std::min(packs_per_thread, packs);
  }
  const RowPlan plan = plan_row_reduction(work, packs_per_thread);
  launch(plan.staged ? norm_forward_kernel<In, Out, Parameter, true>
                     : norm_forward_kernel<In, Out, Parameter, false>,
         plan.shape, stream, args, plan.layout, 1.f / static_cast<float>(args.width),
         stages_residual);
}

}  // namespace

void norm_forward_cuda(const NormForward& args, Stream stream) {
  const DType parameters = args.weight.data != nullptr ? args.weight.type : args.bias.type;
  dispatch<Conversion::kWidenOrNarrow>(args.input.type, args.output.type,
                                       [&]<class In, class Out>() {
                                         if (parameters == DType::kFloat32)
                                           return launch_forward<In, Out, float>(args, stream);
                                         launch_forward<In, Out, In>(args, stream);
                                       });
}

}  // namespace hotops::nn
