// Both epilogues run while the other warpgroup has the tensor cores. One warp has a scheduler to
// itself there, so nothing hides a load's latency unless the code asks for it early.
#include "core/nn/gated_matmul.h"

#include <utility>

#include "core/gemm/kernel.cuh"
#include "core/gemm/stripes.cuh"
#include "core/nn/gated_form.cuh"

namespace hotops::nn {
namespace {

using gemm::kRowLanes;
using gemm::kStripeRows;
using gemm::PingPong;
using gemm::row_of;
using gemm::Tile;
using gemm::ptx::store_if;
using Accumulators = gemm::Accumulators<PingPong>;

constexpr int N = gemm::kAlignment;
constexpr int kHalfTile = PingPong::kColumns / 2;
static_assert(kGatedTileColumns == PingPong::kColumns);

template <class T, bool kPlain>
struct GatedEpilogue {
  using Stripes = gemm::Stripes<T, PingPong>;

  GatedMatmul args;
  int columns;  // of the matmul

  __device__ Gating gating() const { return kPlain ? Gating::kSeparate : args.form.gating; }

  // Each half of a tile has its own matrix, or else its own columns.
  __device__ int first_column(const Tile& tile, int half) const {
    return tile.n + (gating() == Gating::kSeparate ? 0 : half * kHalfTile);
  }

  template <class Void>
  __device__ StridedRows<Void> matrix(const GateAndUp<Void>& both, int half) const {
    return gating() == Gating::kSeparate && half == 1 ? both.up : both.gate;
  }

  __device__ void add_biases(const Tile& tile, Accumulators& accumulators) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (matrix(args.biases, half).data == nullptr) continue;
      const int first = first_column(tile, half) + threadIdx.x % 4 * 2;
      const T* biases = row_of<T>(matrix(args.biases, half), tile.group) + first;
#pragma unroll
      for (int j = 0; j < kHalfTile / N; ++j) {
        const auto* pair = reinterpret_cast<const uint32_t*>(biases + N * j);
        const Floats<2> bias =
            widen(same_bits<Pack<T, 2>>(first + N * j < columns ? __ldg(pair) : 0));
#pragma unroll
        for (int i = 0; i < 4 * PingPong::kSlabs; ++i) {
          accumulators.sums[i / 4][4 * (half * kHalfTile / N + j) + i % 4] += bias[i % 2];
        }
      }
    }
  }

  // In these two, four lanes share a row of the stripe. `row` is in the result.
  __device__ void store_hidden(const Tile& tile, const Stripes& stripes, int64_t row,
                               bool is_inside) const {
    const int first = threadIdx.x % 4 * N;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int count = is_inside ? columns - first_column(tile, half) : 0;
      T* const to = row_of<T>(matrix(args.hidden, half), row) + first_column(tile, half) + first;
#pragma unroll
      for (int column = 0; column < kHalfTile; column += 4 * N) {
        const Pack<T, N> pack =
            stripes.pack(threadIdx.x % kWarpSize / 4, half * kHalfTile + first + column);
        store_if(first + column < count, to + column, pack);
      }
    }
  }

  __device__ void store_product(const Tile& tile, const Stripes& stripes, int64_t row,
                                bool is_inside) const {
    const int shift = gating() == Gating::kInterleaved ? 1 : 0;
    const int to_second = gating() == Gating::kSeparate ? kHalfTile : shift * N;
    const int count =
        min((columns - tile.n) >> shift, gating() == Gating::kNone ? 2 * kHalfTile : kHalfTile);
    T* const to = row_of<T>(args.product, row) + (tile.n >> shift);
    const auto packs_at = [&](int column) {
      return widen(stripes.pack(threadIdx.x % kWarpSize / 4, column));
    };
#pragma unroll 1
    for (int first = 0; first < count; first += 4 * N) {
      const int column = first + threadIdx.x % 4 * N;
      const PackPair stored{packs_at(column << shift), packs_at((column << shift) + to_second)};
      const Floats<N> product = GatedPack<T, kPlain>(args.form, stored).product();
      store_if(is_inside && column < count, to + column, narrow<T>(product));
    }
  }

  __device__ void operator()(const Tile& tile, Accumulators& accumulators, uint32_t scratch) const {
    add_biases(tile, accumulators);
    const Stripes stripes(accumulators, scratch);
#pragma unroll 1
    for (int stripe = 0; stripe < Stripes::count(tile); ++stripe) {
      stripes.stage(stripe);
      const int row = Stripes::first_row(stripe) + threadIdx.x % kWarpSize / 4;
      if (args.hidden.gate.data != nullptr)
        store_hidden(tile, stripes, tile.result_row + row, row < tile.rows);
      store_product(tile, stripes, tile.result_row + row, row < tile.rows);
    }
  }
};

// A warp goes through its 32 rows of the tile in 8 rounds, with kRowLanes lanes for each row.
template <class T, bool kPlain>
struct GatedBackwardEpilogue {
  using Stripes = gemm::Stripes<T, PingPong>;

  static constexpr int kRoundRows = kWarpSize / kRowLanes;
  static constexpr int kStep = kRowLanes * N;
  static constexpr int kPacks = PingPong::kColumns / kStep;  // for a lane in a round

  GatedMatmulBackward args;
  int columns;

  // From the warp's rows to the tile's.
  __device__ static int tile_row(int row) { return Accumulators::row(row / 16, 0) + row % 16; }
  __device__ static int warp_row(int round) {
    return round * kRoundRows + threadIdx.x % kWarpSize / kRowLanes;
  }
  __device__ static int first_column() { return threadIdx.x % kRowLanes * N; }

  __device__ Gating gating() const { return kPlain ? Gating::kSeparate : args.form.gating; }
  __device__ int spread() const { return gating() == Gating::kInterleaved ? 2 : 1; }

  // This lane's first pack in one of the tile's rows, and the other pack that belongs to it.
  template <class Void>
  __device__ auto packs_at(const GateAndUp<Void>& both, const Tile& tile, int row) const {
    const int column = tile.n + first_column();
    auto* first = row_of<T>(both.gate, tile.result_row + row) + spread() * column;
    return std::pair(first, gating() == Gating::kSeparate
                                ? row_of<T>(both.up, tile.result_row + row) + column
                                : first + (spread() - 1) * N);
  }

  // The columns that this lane's row has in the result, from the lane's first.
  __device__ int count(const Tile& tile, int round) const {
    return tile_row(warp_row(round)) < tile.rows ? columns - tile.n - first_column() : 0;
  }

  // Nothing is loaded for the round after the last: its rows lie beyond the tile.
  __device__ void load(const Tile& tile, int round, int i, uint4 (&packs)[2]) const {
    const auto [first, second] = packs_at(args.hidden, tile, tile_row(warp_row(round)));
    gemm::ptx::load_if(i * kStep < count(tile, round), packs[0], first + spread() * i * kStep);
    gemm::ptx::load_if(i * kStep < count(tile, round), packs[1], second + spread() * i * kStep);
  }

  // Returns this lane's part of the scale's gradient. Each pack's registers are refilled for the
  // next round as soon as they have been read.
  __device__ float finish_round(const Tile& tile, const Stripes& stripes, int round, float scale,
                                uint4 (&hidden)[kPacks][2]) const {
    const int row = tile_row(warp_row(round));
    const auto [to_first, to_second] = packs_at(args.grad_hidden, tile, row);
    T* const to_product = row_of<T>(args.product, tile.result_row + row) + tile.n + first_column();
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const PackPair stored{widen(same_bits<Pack<T, N>>(hidden[i][0])),
                            widen(same_bits<Pack<T, N>>(hidden[i][1]))};
      load(tile, round + 1, i, hidden[i]);
      const Floats<N> dy =
          widen(stripes.pack(warp_row(round) % kStripeRows, first_column() + i * kStep));
      const GatedPack<T, kPlain> gated(args.form, stored);
      const Floats<N> product = gated.product();
      const PackPair gradients = gated.gradients(generate<N>([&](int j) { return dy[j] * scale; }));
      const float part = sum_of(generate<N>([&](int j) { return dy[j] * product[j]; }));
      const bool is_inside = i * kStep < count(tile, round);
      const bool has_gradient = is_inside && args.grad_hidden.gate.data != nullptr;
      dot += is_inside ? part : 0.f;
      store_if(is_inside && args.product.data != nullptr, to_product + i * kStep,
               narrow<T>(generate<N>([&](int j) { return product[j] * scale; })));
      store_if(has_gradient, to_first + spread() * i * kStep, narrow<T>(gradients.first));
      store_if(has_gradient && gating() != Gating::kNone, to_second + spread() * i * kStep,
               narrow<T>(gradients.second));
    }
    return dot;
  }

  __device__ void operator()(const Tile& tile, const Accumulators& accumulators,
                             uint32_t scratch) const {
    const Stripes stripes(accumulators, scratch);
    const int lane = threadIdx.x % kWarpSize;
    uint4 hidden[kPacks][2]{};
    // Each lane looks after the scale of one of the warp's rows.
    const bool has_scale = args.scales != nullptr && tile_row(lane) < tile.rows;
    int index = 0;
    float scale = 1;
    float grad_scale = 0;
#pragma unroll 1
    for (int round = 0; round < 2 * Stripes::count(tile); ++round) {
      // Before the loop, ptxas would start this while the sums still fill the registers.
      if (round == 0) {
#pragma unroll
        for (int i = 0; i < kPacks; ++i) load(tile, 0, i, hidden[i]);
        if (has_scale) index = __ldg(args.scale_indices + tile.result_row + tile_row(lane));
        if (has_scale) scale = __ldg(args.scales + index);
      }
      if (round % 2 == 0) stripes.stage(round / 2);
      float dot =
          finish_round(tile, stripes, round, __shfl_sync(~0U, scale, warp_row(round)), hidden);
      if (args.grad_scales == nullptr) continue;
#pragma unroll
      for (int lanes = 1; lanes < kRowLanes; lanes *= 2) dot += __shfl_xor_sync(~0U, dot, lanes);
      dot = __shfl_sync(~0U, dot, lane % kRoundRows * kRowLanes);
      if (lane / kRoundRows == round) grad_scale = dot;
    }
    if (!has_scale || args.grad_scales == nullptr) return;
    const int64_t tiles = ceil_div(columns, kGatedTileColumns);
    args.grad_scales[index * tiles + tile.n / kGatedTileColumns] = grad_scale;
  }
};

template <template <class, bool> class Epilogue, class Args>
void launch_gated(const gemm::Problem& problem, const Args& args, Stream stream) {
  const gemm::BandScheduler scheduler(problem,
                                      problem.second_b != nullptr ? kHalfTile : PingPong::kColumns);
  gemm::dispatch_16_bits(problem.type, [&]<class T>() {
    const auto run = [&](const auto& epilogue) {
      using enum gemm::Layout;
      problem.layout == kNT
          ? gemm::launch_gemm<T, PingPong, kNT>(problem, scheduler, epilogue, stream)
          : gemm::launch_gemm<T, PingPong, kNN>(problem, scheduler, epilogue, stream);
    };
    is_plain(args.form) ? run(Epilogue<T, true>{args, problem.n})
                        : run(Epilogue<T, false>{args, problem.n});
  });
}

}  // namespace

void gated_matmul_cuda(const gemm::Problem& problem, const GatedMatmul& args, Stream stream) {
  launch_gated<GatedEpilogue>(problem, args, stream);
}

void gated_matmul_backward_cuda(const gemm::Problem& problem, const GatedMatmulBackward& args,
                                Stream stream) {
  launch_gated<GatedBackwardEpilogue>(problem, args, stream);
}

}  // namespace hotops::nn
