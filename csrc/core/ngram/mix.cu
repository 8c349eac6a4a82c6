// Engram's gated value and causal convolution. A thread holds the taps of a few columns in
// registers and loops over a chain of tokens, keeping the last normalized values in a sliding
// window. The forward pass writes the output once. In the backward pass the same loop computes the
// gradient of the norm's output, and a second kernel reduces that and the output's gradient for
// each token.
#include "core/ngram/mix.h"

#include "core/common/subwarp_rows.cuh"
#include "core/nn/activations.cuh"

namespace hotops::ngram {
namespace {

constexpr int kMixPack = 4;
constexpr int kHalo = kMaxTaps - 1;
// How many tokens are loaded before any is used, to hide memory latency.
constexpr int kBatchSteps = 4;

// The rstd of u = gate * value, so that rms_norm(u) = gate * rstd * value.
__device__ float rstd_of(const Mix& mix, float gate, float mean_square) {
  return rsqrtf(gate * gate * mean_square + mix.epsilon);
}

template <class T, int N>
__global__ void __launch_bounds__(kSubwarpBlock) mean_squares_kernel(Mix mix) {
  const int64_t token = subwarp_row();
  const bool exists = token < mix.batch * mix.length;
  const T* value = static_cast<const T*>(mix.value.data) + token * mix.width;
  float squares = 0.f;
  for_each_column<N>(exists ? mix.width : 0, [&](int column) {
    const Floats<N> v = load<N>(value + column);
    squares += dot(v, v);
  });
  squares = RowReducer(1).reduce<Sum>(squares);
  if (exists && threadIdx.x == 0) mix.mean_squares[token] = squares / mix.width;
}

// Entry j belongs to the token j steps back.
template <int N>
struct Window {
  __device__ void push(const Floats<N>& newest) {
#pragma unroll
    for (int back = kHalo; back > 0; --back) entries[back] = entries[back - 1];
    entries[0] = newest;
  }

  Floats<N> entries[kMaxTaps] = {};
};

template <int N>
__device__ __forceinline__ void add_product(Floats<N>& total, const Floats<N>& a,
                                            const Floats<N>& b) {
  total = generate<N>([&](int i) { return total[i] + a[i] * b[i]; });
}

// Runs the convolution on one thread's columns, one chain of tokens at a time.
template <class T, int N, bool kBackward>
class Walker {
 public:
  // `output` gets the layer's output or, in the backward pass, the gradient of rms_norm(u).
  __device__ Walker(const Mix& mix, int column, const T* grad_output, T* output)
      : mix_(mix),
        columns_(mix.branches * mix.width),
        gates_(mix.gates + column / mix.width),
        value_(static_cast<const T*>(mix.value.data) + column % mix.width),
        grad_output_(grad_output + column),
        output_(output + column) {
#pragma unroll
    for (int back = 0; back < kMaxTaps; ++back) {
      taps_[back] = generate<N>([&](int i) {
        return back < mix.tap_count ? mix.taps[tap_index(column + i, back)] : 0.f;
      });
    }
  }

  __device__ void walk(int64_t chain) {
    const int64_t residue = chain % mix_.dilation;
    const int64_t segment = chain / mix_.dilation % mix_.chains_per_residue();
    const int64_t sequence = chain / mix_.dilation / mix_.chains_per_residue();
    const int64_t start = residue + segment * Mix::kChainTokens * mix_.dilation;
    if (start >= mix_.length) return;
    const int64_t remaining = ceil_div(mix_.length - start, mix_.dilation);
    first_token_ = sequence * mix_.length + start;
    own_steps_ = min(remaining, int64_t{Mix::kChainTokens});
    // A token's gradient is complete only after the kHalo later tokens that read it.
    const int end = own_steps_ + (kBackward ? kHalo : 0);
    const int end_of_tokens = min(remaining, int64_t{end});
    normed_ = {};
    grad_normed_ = {};
    reach_ = -1;
    for (int first = segment == 0 ? 0 : -kHalo; first < end; first += kBatchSteps) {
      Token tokens[kBatchSteps] = {};
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i) {
        if (first + i < end_of_tokens) tokens[i] = read(first + i);
      }
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i) advance(first + i, tokens[i]);
    }
  }

  __device__ void write_grad_taps(int column, float* grad_taps) const {
#pragma unroll
    for (int back = 0; back < kMaxTaps; ++back) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (back < mix_.tap_count) grad_taps[tap_index(column + i, back)] = grad_taps_[back][i];
      }
    }
  }

 private:
  struct Token {
    Pack<T, N> value;
    Pack<T, N> upstream;
    float gate;
    float mean_square;
    int document;  // The low bits tell neighbouring documents apart.
  };

  __device__ int64_t tap_index(int column, int back) const {
    return (int64_t{column} + 1) * mix_.tap_count - 1 - back;
  }

  __device__ int64_t token_at(int step) const { return first_token_ + step * mix_.dilation; }

  __device__ Token read(int step) const {
    const int64_t token = token_at(step);
    Token result{read_pack<N>(value_ + token * mix_.width),
                 {},
                 gates_[token * mix_.branches],
                 mix_.mean_squares[token]};
    if (kBackward && step >= 0) result.upstream = read_pack<N>(grad_output_ + token * columns_);
    if (mix_.documents != nullptr) result.document = static_cast<int>(mix_.documents[token]);
    return result;
  }

  __device__ void advance(int step, const Token& token) {
    if (token.document != document_) {
      normed_ = {};
      reach_ = -1;
    }
    document_ = token.document;
    ++reach_;
    const Floats<N> value = widen(token.value);
    const float scale = token.gate == 0.f || mix_.tap_count == 0
                            ? 0.f
                            : token.gate * rstd_of(mix_, token.gate, token.mean_square);
    normed_.push(generate<N>([&](int i) { return scale * value[i]; }));
    Floats<N> z{};
#pragma unroll
    for (int back = 0; back < kMaxTaps; ++back) add_product(z, taps_[back], normed_.entries[back]);

    if constexpr (kBackward) {
      propagate(step, z, widen(token.upstream));
    } else {
      write(step, generate<N>(
                      [&](int i) { return token.gate * value[i] + nn::Silu<T>::at(z[i]).value; }));
    }
  }

  __device__ void propagate(int step, const Floats<N>& z, const Floats<N>& upstream) {
    const Floats<N> grad_z =
        generate<N>([&](int i) { return upstream[i] * nn::Silu<T>::at(z[i]).slope; });
    grad_normed_.push({});
#pragma unroll
    for (int back = 0; back < kMaxTaps; ++back) {
      if (step < own_steps_) add_product(grad_taps_[back], grad_z, normed_.entries[back]);
      if (back <= reach_) add_product(grad_normed_.entries[back], grad_z, taps_[back]);
    }
    write(step - kHalo, grad_normed_.entries[kHalo]);
  }

  __device__ void write(int step, const Floats<N>& values) const {
    if (step >= 0 && step < own_steps_) store(output_ + token_at(step) * columns_, values);
  }

  const Mix& mix_;
  int columns_;
  const float* gates_;
  const T* value_;
  const T* grad_output_;
  T* output_;
  Floats<N> taps_[kMaxTaps];  // newest first
  Floats<N> grad_taps_[kMaxTaps] = {};

  int64_t first_token_ = 0;
  int own_steps_ = 0;
  Window<N> normed_;
  Window<N> grad_normed_;
  int document_ = 0;
  int reach_ = 0;  // how many steps back the document goes
};

template <class T, int N, bool kBackward>
__global__ void __launch_bounds__(kSubwarpBlock)
    walk_kernel(const __grid_constant__ Mix mix, const T* grad_output, T* output,
                float* partial_grad_taps) {
  const int columns = mix.branches * mix.width;
  const int column = (blockIdx.x * blockDim.x + threadIdx.x) * N;
  if (column >= columns) return;
  Walker<T, N, kBackward> walker(mix, column, grad_output, output);
  for (int64_t chain = blockIdx.y; chain < mix.chains(); chain += gridDim.y) walker.walk(chain);
  if constexpr (kBackward) {
    walker.write_grad_taps(column,
                           partial_grad_taps + int64_t{blockIdx.y} * columns * mix.tap_count);
  }
}

// One block for each token. It reads both gradients twice, the second time from the cache.
template <class T, int N>
__global__ void __launch_bounds__(kSubwarpBlock)
    token_gradients_kernel(const __grid_constant__ Mix mix, MixGradients gradients) {
  const int64_t token = blockIdx.x;
  const int64_t first_row = token * mix.branches;
  const T* value = static_cast<const T*>(mix.value.data) + token * mix.width;
  const float mean_square = mix.mean_squares[token];
  const bool convolves = mix.tap_count > 0;
  const auto scale_of = [&](float gate) {
    return convolves ? rstd_of(mix, gate, mean_square) : 0.f;
  };
  // The gradients of the output and of rms_norm(u).
  const auto upstream = [&](int branch, int column) {
    const int64_t at = (first_row + branch) * mix.width + column;
    return std::pair(
        load<N>(static_cast<const T*>(gradients.grad_output.data) + at),
        convolves ? load<N>(static_cast<const T*>(gradients.scratch.data) + at) : Floats<N>{});
  };

  RowReducer reducer(1);
  float through_norms = 0.f;
  for (int branch = 0; branch < mix.branches; ++branch) {
    Floats<2> dots{};
    for_each_column<N>(mix.width, [&](int column) {
      const auto [direct, normed] = upstream(branch, column);
      const Floats<N> v = load<N>(value + column);
      dots = {dots[0] + dot(direct, v), dots[1] + dot(normed, v)};
    });
    dots = reducer.reduce<Sum>(dots);
    const float gate = mix.gates[first_row + branch];
    const float scale = scale_of(gate);
    through_norms += dots[1] * (gate * scale) * (gate * scale) * (gate * scale);
    if (threadIdx.x == 0) {
      gradients.grad_gates[first_row + branch] =
          dots[0] + dots[1] * (mix.epsilon * scale * scale) * scale;
    }
  }

  for (int column = threadIdx.x * N; column < mix.width; column += blockDim.x * N) {
    const Floats<N> v = load<N>(value + column);
    Floats<N> total = generate<N>([&](int i) { return v[i] * (-through_norms / mix.width); });
#pragma unroll 4
    for (int branch = 0; branch < mix.branches; ++branch) {
      const auto [direct, normed] = upstream(branch, column);
      const float gate = mix.gates[first_row + branch];
      add_product(total, direct, filled<N>(gate));
      add_product(total, normed, filled<N>(gate * scale_of(gate)));
    }
    store(static_cast<T*>(gradients.grad_value.data) + token * mix.width + column, total);
  }
}

template <class T, bool kBackward>
void launch_walk(const Mix& mix, unsigned walkers, ConstBuffer grad_output, Buffer output,
                 float* partial_grad_taps, Stream stream) {
  dispatch_pack<kMixPack>(mix.width, [&]<int N>() {
    const dim3 grid(ceil_div(mix.branches * mix.width / N, kSubwarpBlock), walkers);
    launch(walk_kernel<T, N, kBackward>, {grid, kSubwarpBlock}, stream, mix,
           static_cast<const T*>(grad_output.data), static_cast<T*>(output.data),
           partial_grad_taps);
  });
}

}  // namespace

void mix_forward_cuda(const Mix& mix, Buffer output, Stream stream) {
  constexpr int64_t kMaxGridY = 65535;
  dispatch(mix.value.type, [&]<class T>() {
    dispatch_pack<kPackSize<T>>(mix.width, [&]<int N>() {
      launch(mean_squares_kernel<T, N>, subwarp_launch(mix.batch * mix.length, mix.width / N),
             stream, mix);
    });
    launch_walk<T, false>(mix, std::min(mix.chains(), kMaxGridY), {}, output, nullptr, stream);
  });
}

void mix_backward_cuda(const Mix& mix, const MixGradients& gradients, Stream stream) {
  dispatch(mix.value.type, [&]<class T>() {
    if (mix.tap_count > 0) {
      launch_walk<T, true>(mix, gradients.partial_count, gradients.grad_output, gradients.scratch,
                           gradients.partial_grad_taps, stream);
    }
    dispatch_pack<kPackSize<T>>(mix.width, [&]<int N>() {
      const unsigned warps =
          std::min(ceil_div(mix.width / N, kWarpSize), kSubwarpBlock / kWarpSize);
      launch(token_gradients_kernel<T, N>, {grid_extent(mix.batch * mix.length), warps * kWarpSize},
             stream, mix, gradients);
    });
  });
}

}  // namespace hotops::ngram
