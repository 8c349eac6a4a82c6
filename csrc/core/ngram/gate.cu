// Engram's gate. The forward pass reads the hidden state and the key once, and saves three floats a
// row. With those the backward pass needs no row reduction: two reads and two writes.
#include "core/ngram/gate.h"

#include "core/common/subwarp_rows.cuh"

namespace hotops::ngram {
namespace {

template <class Hidden, class Key, int N>
__global__ void __launch_bounds__(kSubwarpBlock)
    gate_forward_kernel(Gate gate, float epsilon, float* gates, GateSlopes* slopes) {
  const int64_t row = subwarp_row();
  const bool exists = row < gate.tokens * gate.branches;
  const auto* hidden = static_cast<const Hidden*>(gate.hidden.data) + row * gate.width;
  const auto* key = static_cast<const Key*>(gate.key.data) + row * gate.width;
  const float* gain = gate.gain + row % gate.branches * gate.width;
  Floats<2> squares{};
  float cross = 0.f;
  for_each_column<N>(exists ? gate.width : 0, [&](int column) {
    const Floats<N> h = load<N>(hidden + column);
    const Floats<N> k = load<N>(key + column);
    squares[0] += dot(h, h);
    squares[1] += dot(k, k);
    cross += dot(generate<N>([&](int i) { return h[i] * k[i]; }), load_any<N>(gain + column));
  });
  RowReducer reducer(1);
  squares = reducer.reduce<Sum>(squares);
  cross = reducer.reduce<Sum>(cross);
  if (!exists || threadIdx.x != 0) return;

  const auto width = static_cast<float>(gate.width);
  const float hidden_square = squares[0] / width + epsilon;
  const float key_square = squares[1] / width + epsilon;
  const float scale = 1.f / (sqrtf(hidden_square) * sqrtf(key_square * width));
  const float score = cross * scale;
  const bool is_clamped = fabsf(score) < kSmallestScore;
  const float root = sqrtf(is_clamped ? kSmallestScore : fabsf(score));
  const float decay = expf(score == 0.f ? 0.f : -root);
  const float upper = 1.f / (1.f + decay);
  gates[row] = score < 0.f ? decay * upper : upper;
  const float slope = is_clamped ? 0.f : decay * upper * upper / (2.f * root);
  slopes[row] = {slope * scale, slope * score / (hidden_square * width),
                 slope * score / (key_square * width)};
}

// A thread handles the same columns for many tokens, and sums their gain's gradient in registers.
template <class Hidden, class Key, int N>
__global__ void __launch_bounds__(kSubwarpBlock)
    gate_backward_kernel(Gate gate, GateGradients gradients) {
  const int columns = gate.branches * gate.width;
  const int column = (blockIdx.x * blockDim.x + threadIdx.x) * N;
  if (column >= columns) return;
  const int branch = column / gate.width;
  const Floats<N> gain = load_any<N>(gate.gain + column);
  Floats<N> grad_gain{};
  for (int64_t token = blockIdx.y; token < gate.tokens; token += gridDim.y) {
    const int64_t at = token * columns + column;
    Floats<N> h = load<N>(static_cast<const Hidden*>(gate.hidden.data) + at);
    Floats<N> k = load<N>(static_cast<const Key*>(gate.key.data) + at);
    const float upstream = gradients.grad_gates[token * gate.branches + branch];
    GateSlopes slopes = gradients.slopes[token * gate.branches + branch];
    // A masked position may hold NaN, which a zero gradient would not cancel.
    if (upstream == 0.f) {
      h = k = {};
      slopes = {};
    }
    const auto gradient = [&](const Floats<N>& own, float own_slope, const Floats<N>& other) {
      return generate<N>([&](int i) {
        return upstream * (slopes.cross * gain[i] * other[i] - own_slope * own[i]);
      });
    };
    store(static_cast<Hidden*>(gradients.grad_hidden.data) + at, gradient(h, slopes.hidden, k));
    store(static_cast<Key*>(gradients.grad_key.data) + at, gradient(k, slopes.key, h));
    grad_gain =
        generate<N>([&](int i) { return grad_gain[i] + upstream * slopes.cross * h[i] * k[i]; });
  }
  float* partial = gradients.partial_grad_gain + int64_t{blockIdx.y} * columns + column;
#pragma unroll
  for (int i = 0; i < N; ++i) partial[i] = grad_gain[i];
}

// Calls body.operator()<Hidden, Key, N>().
template <class Body>
void dispatch_gate(const Gate& gate, const Body& body) {
  dispatch<Conversion::kWiden>(gate.key.type, gate.hidden.type, [&]<class Key, class Hidden>() {
    dispatch_pack<kPackSize<Hidden, Key>>(
        gate.width, [&]<int N>() { body.template operator()<Hidden, Key, N>(); });
  });
}

}  // namespace

void gate_forward_cuda(const Gate& gate, float epsilon, float* gates, GateSlopes* slopes,
                       Stream stream) {
  dispatch_gate(gate, [&]<class Hidden, class Key, int N>() {
    launch(gate_forward_kernel<Hidden, Key, N>,
           subwarp_launch(gate.tokens * gate.branches, gate.width / N), stream, gate, epsilon,
           gates, slopes);
  });
}

void gate_backward_cuda(const Gate& gate, const GateGradients& gradients, Stream stream) {
  dispatch_gate(gate, [&]<class Hidden, class Key, int N>() {
    const dim3 grid(ceil_div(gate.branches * gate.width / N, kSubwarpBlock),
                    gradients.partial_count);
    launch(gate_backward_kernel<Hidden, Key, N>, {grid, kSubwarpBlock}, stream, gate, gradients);
  });
}

}  // namespace hotops::ngram
