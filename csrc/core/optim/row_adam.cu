// Part of a warp updates each row: it reads the gradient, and reads and writes values and moments.
#include "core/optim/row_adam.h"

#include <cassert>

#include "core/common/subwarp_rows.cuh"
#include "core/optim/merge.h"

namespace hotops::optim {
namespace {

template <class T, int N>
__global__ void __launch_bounds__(kSubwarpBlock)
    row_adam_kernel(const __grid_constant__ RowAdam adam) {
  if (adam.is_skipped()) return;
  const int64_t entry = subwarp_row();
  const int64_t row = entry < adam.count ? adam.rows[entry] : kMergedAway;
  assert(row >= kMergedAway && row < adam.table_rows && "sparse_row_adam: a row is out of range");
  // A group without a row must not return early, as its warp's reduction needs every lane.
  const int width = row == kMergedAway ? 0 : adam.width;
  const AdamStep step(adam);
  const auto gradient_at = [&](int column) {
    const Floats<N> scaled = load<N>(adam.gradients + entry * adam.width + column);
    return generate<N>([&](int i) { return step.unscaled(scaled[i]); });
  };

  float row_moment = 0.f;
  if (adam.rowwise) {
    const bool keeps_moment = threadIdx.x == 0 && width > 0;
    float squares = 0.f;
    for_each_column<N>(
        width, [&](int column) { squares += dot(gradient_at(column), gradient_at(column)); });
    // One thread reads the old moment and shares it, so that no thread reads the updated one.
    const Floats<2> totals = RowReducer(1).reduce<Sum>(
        Floats<2>{squares, keeps_moment ? adam.second_moments[row] : 0.f});
    row_moment = step.second_moment(totals[1], totals[0] / static_cast<float>(adam.width));
    if (keeps_moment) adam.second_moments[row] = row_moment;
  }

  for (int column = threadIdx.x * N; column < width; column += blockDim.x * N) {
    const int64_t element = row * adam.width + column;
    T* const values = static_cast<T*>(adam.table.data) + element;
    const Floats<N> gradient = gradient_at(column);
    const Floats<N> old = load<N>(values);
    Floats<N> first = load<N>(adam.first_moments + element);
    Floats<N> second = filled<N>(row_moment);
    if (!adam.rowwise) {
      second = load<N>(adam.second_moments + element);
      second = generate<N>(
          [&](int i) { return step.second_moment(second[i], gradient[i] * gradient[i]); });
      store(adam.second_moments + element, second);
    }
    first = generate<N>([&](int i) { return step.first_moment(first[i], gradient[i]); });
    store(adam.first_moments + element, first);
    const PhiloxBits bits = step.random_bits(element);
    store(values, generate<N>([&](int i) {
            const uint32_t word = bits.words[N == 1 ? element % AdamStep::kGroup : i];
            return step.moved(old[i], first[i], second[i], kDTypeOf<T>, word);
          }));
  }
}

}  // namespace

void row_adam_cuda(const RowAdam& adam, Stream stream) {
  dispatch(adam.table.type, [&]<class T>() {
    const auto run = [&]<int N>() {
      launch(row_adam_kernel<T, N>, subwarp_launch(adam.count, adam.width / N), stream, adam);
    };
    // A table may be a slice of a flat buffer.
    const auto address = [](const void* data) { return reinterpret_cast<uintptr_t>(data); };
    const uintptr_t addresses =
        address(adam.table.data) | address(adam.first_moments) | address(adam.second_moments);
    if (addresses % kBufferAlignment != 0) return run.template operator()<1>();
    dispatch_pack<AdamStep::kGroup>(adam.width, run);
  });
}

}  // namespace hotops::optim
