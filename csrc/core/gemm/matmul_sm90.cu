// The GEMM whose epilogue only stores the result.
#include "core/gemm/kernel.cuh"
#include "core/gemm/stripes.cuh"

namespace hotops::gemm {
namespace {

template <class T>
struct StoreResult {
  StridedRows<void> result;
  int columns;

  template <class Shape>
  __device__ void operator()(const Tile& tile, const Accumulators<Shape>& accumulators,
                             uint32_t scratch) const {
    Stripes<T, Shape>(accumulators, scratch).store(tile, result, columns);
  }
};

template <class Shape>
void launch_matmul(const Problem& problem, StridedRows<void> result, Stream stream) {
  const BandScheduler scheduler(problem, Shape::kColumns);
  dispatch_16_bits(problem.type, [&]<class T>() {
    const StoreResult<T> store{result, problem.n};
    dispatch_layout(problem.layout, [&]<Layout kLayout>() {
      launch_gemm<T, Shape, kLayout>(problem, scheduler, store, stream);
    });
  });
}

// The time that tiles of this width take, if each waits that many values of k for its epilogue.
int64_t estimated_cost(const Problem& problem, int columns, int idle_depth) {
  const bool cuts_k = problem.layout == Layout::kTN;
  const int64_t tiles = int64_t{ceil_div(problem.m, kTileRows)} * ceil_div(problem.n, columns) *
                        (cuts_k ? problem.groups : 1);
  const int64_t blocks = device_facts().multiprocessors;
  const int64_t depth = cuts_k ? problem.k / problem.groups : problem.k;
  // The groups' sizes aren't known here, so their last wave may be of any size.
  const int64_t slots = problem.groups > 1 ? tiles + blocks / 2 : ceil_div(tiles, blocks) * blocks;
  return slots * columns * (depth + idle_depth);
}

bool prefers_cooperative(const Problem& problem) {
  // Over a long k, narrow tiles drift apart until they no longer share their loads in L2.
  constexpr int kLongDepth = 8192;
  constexpr int kEpilogueDepth = 192;
  if (problem.layout != Layout::kTN && problem.k > kLongDepth) return true;
  return estimated_cost(problem, Cooperative::kColumns, kEpilogueDepth) <
         estimated_cost(problem, PingPong::kColumns, 0);
}

}  // namespace

void matmul_cuda(const Problem& problem, StridedRows<void> result, Stream stream) {
  prefers_cooperative(problem) ? launch_matmul<Cooperative>(problem, result, stream)
                               : launch_matmul<PingPong>(problem, result, stream);
}

}  // namespace hotops::gemm
