// Both epilogues run while the other warpgroup has the tensor cores. So they can afford to choose
// the activation at run time, which keeps the number of kernels down.
#include "core/nn/gated_matmul.h"

#include "core/gemm/epilogue/stripe.cuh"
#include "core/gemm/kernel.cuh"
#include "core/nn/activations.cuh"

namespace hotops::nn {
namespace {

using gemm::Accumulators;
using gemm::kStripeRows;
using gemm::PingPong;
using gemm::row_of;
using gemm::Tile;

constexpr int N = gemm::kAlignment;
constexpr int kHalfTile = PingPong::kColumns / 2;
static_assert(kGatedTileColumns == PingPong::kColumns);

struct PackPair {
  Floats<N> first;
  Floats<N> second;

  __device__ float in_turn(int i) const { return i < N ? first[i] : second[i - N]; }

  __device__ PackPair evens_and_odds() const {
    return {generate<N>([&](int i) { return in_turn(2 * i); }),
            generate<N>([&](int i) { return in_turn(2 * i + 1); })};
  }

  __device__ PackPair interleaved() const {
    const auto from = [&](int start) {
      return generate<N>([&](int i) { return i % 2 == 0 ? first[start + i / 2] : second[start + i / 2]; });
    };
    return {from(0), from(N / 2)};
  }
};

// The two factors of a pack of the product, and the gate's slope.
struct GatedTerms {
  Floats<N> active;
  Floats<N> slope;
  Floats<N> up;
};

template <class T>
__device__ __forceinline__ GatedTerms activated(Activation activation, const Floats<N>& gate,
                                                const Floats<N>& up) {
  GatedTerms terms{.up = up};
  dispatch_activation<T>(activation, [&]<class A>() {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const ValueAndSlope result = A::at(gate[i]);
      terms.active[i] = result.value;
      terms.slope[i] = result.slope;
    }
  });
  return terms;
}

__host__ __device__ bool is_plain(const GatedForm& form) {
  return form.limit == std::numeric_limits<float>::infinity() && form.alpha == 1 &&
         form.up_offset == 0;
}

// Unless the form is plain, `active` is alpha times too large, and the clamps' slopes are left out.
template <class T, bool kPlain>
__device__ __forceinline__ GatedTerms gated_terms(const GatedForm& form, const PackPair& hidden) {
  const auto& [gate, up] = hidden;
  if constexpr (kPlain) return activated<T>(form.activation, gate, up);
  // Unlike fminf, a comparison keeps a NaN.
  const auto below = [&](float x) { return x > form.limit ? form.limit : x; };
  return activated<T>(form.activation,
                      generate<N>([&](int i) { return form.alpha * below(hidden.first[i]); }),
                      generate<N>([&](int i) { return form.up_offset - below(-below(hidden.second[i])); }));
}

template <class T, bool kPlain>
struct GatedEpilogue {
  GatedMatmul args;
  int columns;  // of the matmul

  __device__ bool is_separate() const { return args.form.gating == Gating::kSeparate; }

  // Each half of a tile has its own matrix, or else its own columns.
  __device__ int first_column(const Tile& tile, int half) const {
    return tile.n + (is_separate() ? 0 : half * kHalfTile);
  }

  template <class Void>
  __device__ gemm::Rows<Void> matrix(const GateAndUp<Void>& both, int half) const {
    return is_separate() && half == 1 ? both.up : both.gate;
  }

  __device__ void add_biases(const Tile& tile, Accumulators<PingPong>& accumulators) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (matrix(args.biases, half).data == nullptr) continue;
      const int first = first_column(tile, half) + threadIdx.x % 4 * 2;
      const T* biases = row_of<T>(matrix(args.biases, half), tile.group) + first;
#pragma unroll
      for (int j = 0; j < kHalfTile / N; ++j) {
        const auto* pair = reinterpret_cast<const uint32_t*>(biases + N * j);
        const Floats<2> bias = widen(same_bits<Pack<T, 2>>(first + N * j < columns ? __ldg(pair) : 0));
#pragma unroll
        for (int i = 0; i < 4 * PingPong::kSlabs; ++i) {
          accumulators.sums[i / 4][4 * (half * kHalfTile / N + j) + i % 4] += bias[i % 2];
        }
      }
    }
  }

  __device__ void store_hidden(const Tile& tile, const gemm::Stripe<T, PingPong>& stripe) const {
    const int lane = threadIdx.x % kWarpSize;
    const int half = lane / kStripeRows;
    const int row = stripe.first_row + lane % kStripeRows;
    if (args.hidden.gate.data == nullptr) return;
    const int first = first_column(tile, half);
    stripe.store(row_of<T>(matrix(args.hidden, half), tile.result_row + row) + first,
                 lane % kStripeRows, half * kHalfTile,
 half < 2 && row < tile.rows ? min(columns - first, kHalfTile) : 0);
  }

  // Four lanes share a row.
  __device__ void store_product(const Tile& tile, const gemm::Stripe<T, PingPong>& stripe) const {
    const int row = threadIdx.x % kWarpSize / 4;
    const Gating gating = args.form.gating;
    const int shift = gating == Gating::kInterleaved ? 1 : 0;
    const int count = min((columns - tile.n) >> shift, gating == Gating::kNone ? 2 * kHalfTile : kHalfTile);
    T* const to = row_of<T>(args.product, tile.result_row + stripe.first_row + row) + (tile.n >> shift);
#pragma unroll 1
    for (int first = 0; first < count; first += 4 * N) {
      const int column = first + threadIdx.x % 4 * N;
      PackPair hidden{stripe.pack(row, column << shift), filled<N>(1)};
      if (gating != Gating::kNone) {
        hidden.second = stripe.pack(row, shift == 1 ? 2 * column + N : column + kHalfTile);
      }
      if (shift == 1) hidden = hidden.evens_and_odds();
      const GatedTerms terms = gated_terms<T, kPlain>(args.form, hidden);
      const float factor = kPlain ? 1.f : reciprocal_for<T>(args.form.alpha);
      if (stripe.first_row + row >= tile.rows || column >= count) continue;
      store(to + column, generate<N>([&](int i) { return terms.active[i] * factor * terms.up[i]; }));
    }
  }

  __device__ void operator()(const Tile& tile, Accumulators<PingPong>& accumulators,
                             uint32_t scratch) const {
    add_biases(tile, accumulators);
    gemm::for_each_stripe<T>(tile, accumulators, scratch, [&](const auto& stripe) {
      store_hidden(tile, stripe);
      store_product(tile, stripe);
    });
  }
};

template <class T, bool kPlain>
struct GatedBackwardEpilogue {
  static constexpr int kRowLanes = 8;

  GatedMatmulBackward args;
  int columns;
  int prefetches;  // TUNING

  // Where the two packs are that belong to the product's pack at `column`.
  template <class Void>
  __device__ auto* pack_at(const GateAndUp<Void>& both, int which, int64_t row, int column) const {
    if (args.form.gating == Gating::kInterleaved) return row_of<T>(both.gate, row) + 2 * column + which * N;
    return row_of<T>(which == 0 ? both.gate : both.up, row) + column;
  }

  __device__ bool is_gated() const { return args.form.gating != Gating::kNone; }

  // Each lane asks for one of the warp's rows, so that only the first loads wait for memory.
  __device__ void prefetch(const Tile& tile) const {
    const int lane = threadIdx.x % kWarpSize;
    const int row = Accumulators<PingPong>::row(lane / 16, 0) + lane % 16;
    if (row >= tile.rows) return;
    const int bytes = sizeof(T) * min(columns - tile.n, PingPong::kColumns);
    const Gating gating = args.form.gating;
    gemm::ptx::prefetch_to_l2(pack_at(args.hidden, 0, tile.result_row + row, tile.n),
                              gating == Gating::kInterleaved ? 2 * bytes : bytes);
    if (gating != Gating::kSeparate) return;
    gemm::ptx::prefetch_to_l2(pack_at(args.hidden, 1, tile.result_row + row, tile.n), bytes);
  }

  // Returns the pack's part of the scale's gradient.
  __device__ float finish_pack(const Floats<N>& grad_product, PackPair hidden, float scale,
                               int64_t row, int column) const {
    const GatedForm& form = args.form;
    if (form.gating == Gating::kInterleaved) hidden = hidden.evens_and_odds();
    const GatedTerms terms = gated_terms<T, kPlain>(form, hidden);
    const float factor = kPlain ? 1.f : reciprocal_for<T>(form.alpha);
    float dot = 0;
    Floats<N> product;
    PackPair gradients;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float active = terms.active[i] * factor;
      const float dy = grad_product[i] * scale;
      dot += grad_product[i] * (active * terms.up[i]);
      product[i] = active * terms.up[i] * scale;
      gradients.first[i] = !kPlain && hidden.first[i] > form.limit ? 0 : dy * terms.up[i] * terms.slope[i];
      gradients.second[i] = !kPlain && fabsf(hidden.second[i]) > form.limit ? 0 : dy * active;
    }
    if (args.product.data != nullptr) store(row_of<T>(args.product, row) + column, product);
    if (args.grad_hidden.gate.data == nullptr) return dot;
    if (form.gating == Gating::kInterleaved) gradients = gradients.interleaved();
    store(pack_at(args.grad_hidden, 0, row, column), gradients.first);
    if (is_gated()) store(pack_at(args.grad_hidden, 1, row, column), gradients.second);
    return dot;
  }

  // By kRowLanes lanes. They ask for all their packs before they use the first.
  __device__ void finish_row(const Tile& tile, const gemm::Stripe<T, PingPong>& stripe,
                             int stripe_row) const {
    constexpr int kStep = kRowLanes * N;
    constexpr int kPacks = PingPong::kColumns / kStep;
    const bool is_inside = stripe.first_row + stripe_row < tile.rows;
    const int64_t row = tile.result_row + stripe.first_row + stripe_row;
    const int first = threadIdx.x % kRowLanes * N;
    const int count = is_inside ? columns - tile.n : 0;
    const bool has_scale = is_inside && args.scales != nullptr;
    const int64_t index = has_scale ? __ldg(args.scale_indices + row) : 0;
    Pack<T, N> gates[kPacks]{};
    Pack<T, N> ups[kPacks]{};
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int column = first + i * kStep;
      if (column >= count) continue;
      gates[i] = read_pack<N>(pack_at(args.hidden, 0, row, tile.n + column));
      ups[i] = is_gated() ? read_pack<N>(pack_at(args.hidden, 1, row, tile.n + column))
                          : narrow<T>(filled<N>(1));
    }
    const float scale = has_scale ? __ldg(args.scales + index) : 1.f;
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int column = first + i * kStep;
      if (column >= count) continue;
      dot += finish_pack(stripe.pack(stripe_row, column), {widen(gates[i]), widen(ups[i])}, scale,
                         row, tile.n + column);
    }
    if (args.grad_scales == nullptr) return;
#pragma unroll
    for (int lanes = 1; lanes < kRowLanes; lanes *= 2) dot += __shfl_xor_sync(~0U, dot, lanes);
    if (!has_scale || first != 0) return;
    args.grad_scales[index * ceil_div(columns, kGatedTileColumns) + tile.n / kGatedTileColumns] = dot;
  }

  __device__ void operator()(const Tile& tile, const Accumulators<PingPong>& accumulators,
                             uint32_t scratch) const {
    if (prefetches) prefetch(tile);
    gemm::for_each_stripe<T>(tile, accumulators, scratch, [&](const auto& stripe) {
#pragma unroll 1
      for (int row = 0; row < kStripeRows; row += kWarpSize / kRowLanes) {
        finish_row(tile, stripe, row + threadIdx.x % kWarpSize / kRowLanes);
      }
    });
  }
};

template <template <class, bool> class Epilogue, class Args, class... More>
void launch_gated(const gemm::Problem& problem, const Args& args, Stream stream, More... more) {
  const gemm::BandScheduler scheduler(problem, problem.second_b != nullptr ? kHalfTile : PingPong::kColumns);
  gemm::dispatch_16_bits(problem.type, [&]<class T>() {
    const auto run = [&](const auto& epilogue) {
      using enum gemm::Layout;
      problem.layout == kNT ? gemm::launch_gemm<T, PingPong, kNT>(problem, scheduler, epilogue, stream)
                            : gemm::launch_gemm<T, PingPong, kNN>(problem, scheduler, epilogue, stream);
    };
    is_plain(args.form) ? run(Epilogue<T, true>{args, problem.n, more...}) : run(Epilogue<T, false>{args, problem.n, more...});
  });
}

}  // namespace

void gated_matmul_cuda(const gemm::Problem& problem, const GatedMatmul& args, Stream stream) {
  launch_gated<GatedEpilogue>(problem, args, stream);
}

void gated_matmul_backward_cuda(const gemm::Problem& problem, const GatedMatmulBackward& args,
                                Stream stream) {
  launch_gated<GatedBackwardEpilogue>(problem, args, stream, 1 - gemm::tuning[3]);
}

}  // namespace hotops::nn
