// Each thread handles one column of several rows, so it needs only one integer division.
#include "core/common/launch.cuh"
#include "core/pq/cells.h"
#include "core/pq/vector_steps.h"

namespace hotops::pq {
namespace {

constexpr int kCellThreads = 256;
constexpr int kRowsPerThread = 16;

template <class Step>
__global__ void __launch_bounds__(kCellThreads)
    cells_kernel(Step step, int64_t rows, int columns, int64_t row_step, int workers) {
  const int64_t thread = int64_t{blockIdx.x} * kCellThreads + threadIdx.x;
  const int64_t first_row = thread / columns;
  if (first_row >= row_step) return;
  const int column = static_cast<int>(thread - first_row * columns);
  const int worker = blockIdx.x % workers;
  for (int64_t row = first_row; row < rows; row += row_step) step(row, column, worker);
}

}  // namespace

template <class Step>
void for_each_cell_cuda(const Step& step, int64_t rows, int columns, int workers, Stream stream) {
  if (rows == 0) return;
  const int64_t row_step = ceil_div<int64_t>(rows, kRowsPerThread);
  const unsigned blocks = grid_extent(ceil_div<int64_t>(row_step * columns, kCellThreads));
  launch(cells_kernel<Step>, {blocks, kCellThreads}, stream, step, rows, columns, row_step,
         workers);
}

template void for_each_cell_cuda(const Decode&, int64_t, int, int, Stream);
template void for_each_cell_cuda(const FillTables&, int64_t, int, int, Stream);
template void for_each_cell_cuda(const DrawRowKeys&, int64_t, int, int, Stream);
template void for_each_cell_cuda(const AddResiduals&, int64_t, int, int, Stream);
template void for_each_cell_cuda(const CountCodes<int32_t>&, int64_t, int, int, Stream);
template void for_each_cell_cuda(const CountCodes<int64_t>&, int64_t, int, int, Stream);
template void for_each_cell_cuda(const AllDistances&, int64_t, int, int, Stream);

}  // namespace hotops::pq
