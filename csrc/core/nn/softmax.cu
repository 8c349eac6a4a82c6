// Softmax over contiguous rows, each read once and written once. A causal row's hidden keys are
// never read, only written as zeros.
#include "core/nn/softmax.h"

#include "core/common/row_team.cuh"

namespace hotops::nn {
namespace {

__device__ int visible_keys(const SoftmaxShape& shape, int64_t row) {
  if (shape.causal_queries == 0) return static_cast<int>(shape.width);
  return static_cast<int>(shape.width - shape.causal_queries + 1 + row % shape.causal_queries);
}

// Writes result(position) in the visible columns and zeros after them.
template <class T, int N, class Result>
__device__ void write_row(const RowTeam<N>& team, T* matrix, int width, int visible,
                          const Result& result) {
  team.for_each_pack(width, [&](PackPosition at) {
    store(matrix + team.offset, at.column, width,
          at.column < visible ? masked(result(at), at.column, visible, 0.f) : filled<N>(0.f));
  });
}

template <class In, class Out, bool kStaged>
__global__ void __launch_bounds__(kMaxTeamBlock)
    softmax_forward_kernel(SoftmaxShape shape, RowLayout layout, const In* input, Out* output) {
  constexpr int N = kPackSize<In, Out>;
  const RowTeam<N> team(layout, input);
  const int visible = visible_keys(shape, team.row);
  const RowReader<In, N, kStaged> row(team, input, visible);
  TeamReducer reducer(layout.cluster);
  await_copies<0>();

  // Never fused into the subtraction: the largest score must give exactly 0, however large it is.
  const auto scores = [&](PackPosition at) {
    const Floats<N> x = row.unmasked(at);
    return generate<N>([&](int i) { return __fmul_rn(x[i], shape.scale); });
  };
  float top = kNegativeInfinity;
  team.for_each_pack(visible, [&](PackPosition at) {
    top = accumulate<Max>(top, masked(scores(at), at.column, visible, kNegativeInfinity));
  });
  top = reducer.reduce<Max>(top);

  const auto exponentials = [&](PackPosition at) {
    const Floats<N> z = scores(at);
    return generate<N>([&](int i) { return exp_for<Out>(z[i] - top); });
  };
  float total = 0.f;
  team.for_each_pack(visible, [&](PackPosition at) {
    total += accumulate<Sum>(0.f, masked(exponentials(at), at.column, visible, 0.f));
  });
  const float inverse_total = 1.f / reducer.reduce<Sum>(total);

  write_row(team, output, layout.width, visible, [&](PackPosition at) {
    const Floats<N> e = exponentials(at);
    return generate<N>([&](int i) { return e[i] * inverse_total; });
  });
}

template <class In, class Out, bool kStaged>
__global__ void __launch_bounds__(kMaxTeamBlock)
    softmax_backward_kernel(SoftmaxShape shape, RowLayout layout, const Out* grad_output,
                            const Out* output, In* grad_input) {
  constexpr int N = kPackSize<In, Out>;
  const RowTeam<N> team(layout, output);
  const int visible = visible_keys(shape, team.row);
  const RowReader<Out, N, kStaged> gradients(team, grad_output, visible);
  const RowReader<Out, N, kStaged> probabilities(team, output, visible, 1);
  TeamReducer reducer(layout.cluster);
  await_copies<0>();

  float expected = 0.f;
  team.for_each_pack(visible, [&](PackPosition at) {
    const Floats<N> dy = gradients.unmasked(at);
    const Floats<N> y = probabilities.unmasked(at);
    const Floats<N> products = generate<N>([&](int i) { return dy[i] * y[i]; });
    expected += accumulate<Sum>(0.f, masked(products, at.column, visible, 0.f));
  });
  expected = reducer.reduce<Sum>(expected);

  write_row(team, grad_input, layout.width, visible, [&](PackPosition at) {
    const Floats<N> dy = gradients.unmasked(at);
    const Floats<N> y = probabilities.unmasked(at);
    return generate<N>([&](int i) { return shape.scale * y[i] * (dy[i] - expected); });
  });
}

}  // namespace

void softmax_forward_cuda(const SoftmaxShape& shape, ConstBuffer input, Buffer output,
                          Stream stream) {
  if (shape.inner > 1) return softmax_columns_forward_cuda(shape, input, output, stream);
  dispatch<Conversion::kWiden>(input.type, output.type, [&]<class In, class Out>() {
    constexpr int N = kPackSize<In, Out>;
    const RowPlan plan = plan_row_reduction({shape.outer, shape.width, N, sizeof(Pack<In, N>)});
    launch(plan.staged ? softmax_forward_kernel<In, Out, true>
                       : softmax_forward_kernel<In, Out, false>,
           plan.shape, stream, shape, plan.layout, static_cast<const In*>(input.data),
           static_cast<Out*>(output.data));
  });
}

void softmax_backward_cuda(const SoftmaxShape& shape, ConstBuffer grad_output, ConstBuffer output,
                           Buffer grad_input, Stream stream) {
  if (shape.inner > 1) {
    return softmax_columns_backward_cuda(shape, grad_output, output, grad_input, stream);
  }
  dispatch<Conversion::kWiden>(grad_input.type, output.type, [&]<class In, class Out>() {
    constexpr int N = kPackSize<In, Out>;
    const RowPlan plan =
        plan_row_reduction({shape.outer, shape.width, N, 2 * sizeof(Pack<Out, N>)});
    launch(plan.staged ? softmax_backward_kernel<In, Out, true>
                       : softmax_backward_kernel<In, Out, false>,
           plan.shape, stream, shape, plan.layout, static_cast<const Out*>(grad_output.data),
           static_cast<const Out*>(output.data), static_cast<In*>(grad_input.data));
  });
}

}  // namespace hotops::nn
