// Layer norm forward: each row is read once, kept on chip for three passes, and written once.
#include "core/common/row_team.cuh"
#include "core/nn/layer_norm.h"

namespace hotops::nn {
namespace {

template <class In, class Out, bool kStaged>
__global__ void __launch_bounds__(kMaxTeamBlock)
    layer_norm_forward_kernel(LayerNormForward args, RowLayout layout, float inverse_width) {
  constexpr int N = kPackSize<In, Out>;
  const RowTeam team(layout);
  const In* input = static_cast<const In*>(args.input.data) + team.offset;
  const RowSpan<N> span(layout, team, input, layout.width);
  const RowReader<In, N, kStaged> row(span, input);
  TeamReducer reducer(layout.cluster);
  await_copies<0>();

  float total = 0.f;
  span.for_each([&](auto at) { total += sum_of(row[at]); });
  const float rough_mean = reducer.reduce<Sum>(total) * inverse_width;

  // The deviations' own mean is the first pass's rounding error, which matters on a large offset.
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
  const float correction = powers[0] * inverse_width;
  const float variance = powers[1] * inverse_width - correction * correction;
  const float inverse_deviation = rsqrtf((variance < 0.f ? 0.f : variance) + args.epsilon);
  if (team.leads() && args.moments != nullptr) {
    args.moments[team.row] = {rough_mean + correction, inverse_deviation};
  }

  const float shift = -correction * inverse_deviation;
  Out* output = static_cast<Out*>(args.output.data) + team.offset;
  const auto write_row = [&]<class Parameter, bool kShifted>() {
    span.for_each([&]<int M>(Position<M> at) {
      const auto parameter = [&](ConstBuffer buffer, float absent) {
        const auto* vector = static_cast<const Parameter*>(buffer.data);
        if (vector == nullptr) return filled<M>(absent);
        return kShifted ? load_shifted<M>(vector, at.column, layout.width)
                        : load<M>(vector + at.column);
      };
      const Floats<M> weight = parameter(args.weight, 1.f);
      const Floats<M> bias = parameter(args.bias, 0.f);
      const Floats<M> x = row[at];
      store(output + at.column, generate<M>([&](int i) {
              return ((x[i] - rough_mean) * inverse_deviation + shift) * weight[i] + bias[i];
            }));
    });
  };
  const auto write_row_with = [&]<class Parameter>() {
    if (layout.width % N == 0) return write_row.template operator()<Parameter, false>();
    write_row.template operator()<Parameter, true>();
  };
  const DType parameter_type = args.weight.data != nullptr ? args.weight.type : args.bias.type;
  if (std::is_same_v<In, float> || parameter_type == DType::kFloat32) {
    write_row_with.template operator()<float>();
  } else {
    write_row_with.template operator()<In>();
  }
}

}  // namespace

void layer_norm_forward_cuda(const LayerNormForward& args, Stream stream) {
  dispatch<Conversion::kWidenOrNarrow>(
      args.input.type, args.output.type, [&]<class In, class Out>() {
        constexpr int N = kPackSize<In, Out>;
        const RowPlan plan = plan_row_reduction({args.rows, args.width, N, 1});
        launch(plan.staged ? layer_norm_forward_kernel<In, Out, true>
                           : layer_norm_forward_kernel<In, Out, false>,
               plan.shape, stream, args, plan.layout, 1.f / static_cast<float>(args.width));
      });
}

}  // namespace hotops::nn
