// The GEMM whose epilogue only stores the result.
#include "core/gemm/epilogue/stripe.cuh"
#include "core/gemm/kernel.cuh"

namespace hotops::gemm {
namespace {

template <class T>
struct StoreResult {
  Rows<void> result;
  int columns;
  int direct;  // TUNING

  template <class Shape>
  __device__ void operator()(const Tile& tile, const Accumulators<Shape>& accumulators,
                             uint32_t scratch) const {
    const int lane = threadIdx.x % kWarpSize;
    for_each_stripe<T>(tile, accumulators, scratch, [&](const auto& stripe) {
      if (direct) {  // TUNING
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const int row = stripe.first_row + lane / 8 + 4 * j;
#pragma unroll
          for (int i = 0; i < Shape::kColumns; i += 64) {
            const int column = i + lane % 8 * 8;
            const auto pack = read_slot<8, T>(stripe.address(lane / 8 + 4 * j, column));
            if (row < tile.rows && tile.n + column < columns) write_pack(row_of<T>(result, tile.result_row + row) + tile.n + column, pack);
          }
        }
        return;
      }
      const int row = stripe.first_row + lane;
      const bool has_row = lane < kStripeRows && row < tile.rows;
      stripe.store(row_of<T>(result, tile.result_row + row) + tile.n, lane, 0,
                   has_row ? min(columns - tile.n, Shape::kColumns) : 0);
    });
  }
};

template <class Shape>
void launch_matmul(const Problem& problem, Rows<void> result, Stream stream) {
  const BandScheduler scheduler(problem, Shape::kColumns);
  dispatch_16_bits(problem.type, [&]<class T>() {
    const StoreResult<T> store{result, problem.n, tuning[2]};
    switch (problem.layout) {
      case Layout::kNT:
        return launch_gemm<T, Shape, Layout::kNT>(problem, scheduler, store, stream);
      case Layout::kNN:
        return launch_gemm<T, Shape, Layout::kNN>(problem, scheduler, store, stream);
      case Layout::kTN:
        return launch_gemm<T, Shape, Layout::kTN>(problem, scheduler, store, stream);
    }
  });
}

}  // namespace

int* tuning_values() { return tuning; }  // TUNING

void matmul_cuda(const Problem& problem, Rows<void> result, Stream stream) {
  const int depth = problem.layout == Layout::kTN ? problem.k / problem.groups : problem.k;
  (tuning[1] ? tuning[1] == 2 : depth > 3000) ? launch_matmul<Cooperative>(problem, result, stream)
            : launch_matmul<PingPong>(problem, result, stream);
}

}  // namespace hotops::gemm
