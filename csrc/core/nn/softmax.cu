// Softmax over contiguous rows, each read once and written once. A causal row's masked keys are
// never read, only written as zeros.
#include "core/nn/softmax.h"

#include "core/common/thread_group.cuh"

namespace hotops::nn {
namespace {

constexpr int kForwardPacks = 4;  // a thread's share of a row
constexpr int kBackwardPacks = 3;

template <int N, class T>
__device__ void zero_masked_keys(const RowLayout& layout, const ThreadGroup& group, T* row,
                                 int visible) {
  if (visible == layout.width) return;
  RowSpan<N>(layout, group, row + visible, layout.width - visible)
      .for_each([&]<int M>(Position<M> at) { store(row + visible + at.column, filled<M>(0.f)); });
}

template <class In, class Out, bool kStaged>
__global__ void __launch_bounds__(kMaxGroupBlock)
    softmax_forward_kernel(SoftmaxShape shape, RowLayout layout, const In* input, Out* output) {
  constexpr int N = kPackSize<In, Out>;
  const ThreadGroup group(layout);
  const int visible = shape.visible_keys(group.row);
  const RowSpan<N> span(layout, group, input + group.offset, visible);
  const RowReader<In, N, kStaged> row(span, input + group.offset);
  RowReducer reducer(layout.cluster);
  await_copies<0>();

  const float row_max = row.max(span, reducer);
  const auto exponentials = [&]<int M>(Position<M> at, float factor) {
    const Floats<M> x = row[at];
    return generate<M>([&](int i) { return exp_for<Out>(x[i] - row_max, shape.scale) * factor; });
  };
  float total = 0.f;
  span.for_each([&](auto at) { total += sum_of(exponentials(at, 1.f)); });
  const float inverse_total = 1.f / reducer.reduce<Sum>(total);

  output += group.offset;
  span.for_each([&](auto at) { store(output + at.column, exponentials(at, inverse_total)); });
  zero_masked_keys<N>(layout, group, output, visible);
}

template <class In, class Out, bool kStaged>
__global__ void __launch_bounds__(kMaxGroupBlock)
    softmax_backward_kernel(SoftmaxShape shape, RowLayout layout, const Out* grad_output,
                            const Out* output, In* grad_input) {
  constexpr int N = kPackSize<In, Out>;
  const ThreadGroup group(layout);
  const int visible = shape.visible_keys(group.row);
  const RowSpan<N> span(layout, group, output + group.offset, visible);
  const RowReader<Out, N, kStaged> gradients(span, grad_output + group.offset);
  const RowReader<Out, N, kStaged> probabilities(span, output + group.offset, staged_bytes(layout));
  RowReducer reducer(layout.cluster);
  await_copies<0>();

  float dot = 0.f;
  span.for_each([&]<int M>(Position<M> at) {
    const Floats<M> dy = gradients[at];
    const Floats<M> y = probabilities[at];
    dot += sum_of(generate<M>([&](int i) { return dy[i] * y[i]; }));
  });
  dot = reducer.reduce<Sum>(dot);

  grad_input += group.offset;
  span.for_each([&]<int M>(Position<M> at) {
    const Floats<M> dy = gradients[at];
    const Floats<M> y = probabilities[at];
    store(grad_input + at.column,
          generate<M>([&](int i) { return shape.scale * y[i] * (dy[i] - dot); }));
  });
  zero_masked_keys<N>(layout, group, grad_input, visible);
}

// A thread group would be mostly idle on such a row.
bool is_short(const SoftmaxShape& shape) {
  const bool is_whole_packs = shape.causal_queries == 0 && shape.width % 16 == 0;
  return shape.width <= kWarpSize && !is_whole_packs;
}

}  // namespace

void softmax_forward_cuda(const SoftmaxShape& shape, ConstBuffer input, Buffer output,
                          const AllocateFloats& allocate, Stream stream) {
  if (shape.inner > 1) {
    return softmax_columns_forward_cuda(shape, input, output, allocate, stream);
  }
  if (is_short(shape)) return softmax_short_forward_cuda(shape, input, output, stream);
  dispatch<Conversion::kWiden>(input.type, output.type, [&]<class In, class Out>() {
    constexpr int N = kPackSize<In, Out>;
    const RowPlan plan = plan_row_reduction(
        {shape.outer, shape.width, N, 1, shape.causal_queries > 0}, kForwardPacks);
    launch(plan.staged ? softmax_forward_kernel<In, Out, true>
                       : softmax_forward_kernel<In, Out, false>,
           plan.shape, stream, shape, plan.layout, static_cast<const In*>(input.data),
           static_cast<Out*>(output.data));
  });
}

void softmax_backward_cuda(const SoftmaxShape& shape, ConstBuffer grad_output, ConstBuffer output,
                           Buffer grad_input, const AllocateFloats& allocate, Stream stream) {
  if (shape.inner > 1) {
    return softmax_columns_backward_cuda(shape, grad_output, output, grad_input, allocate, stream);
  }
  if (is_short(shape))
    return softmax_short_backward_cuda(shape, grad_output, output, grad_input, stream);
  dispatch<Conversion::kWiden>(grad_input.type, output.type, [&]<class In, class Out>() {
    constexpr int N = kPackSize<In, Out>;
    const RowPlan plan = plan_row_reduction(
        {shape.outer, shape.width, N, 2, shape.causal_queries > 0}, kBackwardPacks);
    launch(plan.staged ? softmax_backward_kernel<In, Out, true>
                       : softmax_backward_kernel<In, Out, false>,
           plan.shape, stream, shape, plan.layout, static_cast<const Out*>(grad_output.data),
           static_cast<const Out*>(output.data), static_cast<In*>(grad_input.data));
  });
}

}  // namespace hotops::nn
