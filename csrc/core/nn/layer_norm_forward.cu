// Layer norm forward: each row is read once, kept on chip for three passes, and written once.
#include "core/common/row_team.cuh"
#include "core/nn/layer_norm.h"

namespace hotops::nn {
namespace {

template <class In, class Out, bool kStaged>
__global__ void __launch_bounds__(kMaxTeamBlock)
    layer_norm_forward_kernel(LayerNormForward args, RowLayout layout) {
  constexpr int N = kPackSize<In, Out>;
  const int width = layout.width;
  const auto* input = static_cast<const In*>(args.input.data);
  const RowTeam<N> team(layout, input);
  const RowReader<In, N, kStaged> row(team, input, width);
  TeamReducer reducer(layout.cluster);
  const float inverse_width = 1.f / static_cast<float>(width);
  await_copies<0>();

  float total = 0.f;
  team.for_each_pack(width,
                     [&](PackPosition at) { total += accumulate<Sum>(0.f, row.read(at, 0.f)); });
  const float rough_mean = reducer.reduce<Sum>(total) * inverse_width;

  // The deviations' own mean is the first pass's rounding error, which matters on a large offset.
  Floats<2> powers{};
  team.for_each_pack(width, [&](PackPosition at) {
    const Floats<N> x = row.read(at, rough_mean);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float deviation = x[i] - rough_mean;
      powers[0] += deviation;
      powers[1] += deviation * deviation;
    }
  });
  powers = reducer.reduce<Sum>(powers);
  const float correction = powers[0] * inverse_width;
  const float variance = powers[1] * inverse_width - correction * correction;
  const float inverse_deviation = rsqrtf((variance < 0.f ? 0.f : variance) + args.epsilon);
  if (team.leads && args.moments != nullptr) {
    args.moments[team.row] = {rough_mean + correction, inverse_deviation};
  }

  const float shift = -correction * inverse_deviation;
  Out* output = static_cast<Out*>(args.output.data) + team.offset;
  team.for_each_pack(width, [&](PackPosition at) {
    const Floats<N> weight = load_parameter<N, In>(args.weight, at.column, width, 1.f);
    const Floats<N> bias = load_parameter<N, In>(args.bias, at.column, width, 0.f);
    const Floats<N> x = row.unmasked(at);
    store(output, at.column, width, generate<N>([&](int i) {
            return ((x[i] - rough_mean) * inverse_deviation + shift) * weight[i] + bias[i];
          }));
  });
}

}  // namespace

void layer_norm_forward_cuda(const LayerNormForward& args, Stream stream) {
  dispatch<Conversion::kWidenOrNarrow>(
      args.input.type, args.output.type, [&]<class In, class Out>() {
        constexpr int N = kPackSize<In, Out>;
        const RowPlan plan = plan_row_reduction({args.rows, args.width, N, sizeof(Pack<In, N>)});
        launch(plan.staged ? layer_norm_forward_kernel<In, Out, true>
                           : layer_norm_forward_kernel<In, Out, false>,
               plan.shape, stream, args, plan.layout);
      });
}

}  // namespace hotops::nn
