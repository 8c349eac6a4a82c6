#include "core/pq/vector_cells.h"

#include "core/common/parallel_for.h"
#include "core/common/simd.h"

namespace hotops::pq {

void add_to_clusters_cpu(const AddToClusters& step, int threads) {
  constexpr int64_t kCellsWorthAThread = 1 << 15;
  const auto parts = static_cast<uint32_t>(std::min<int64_t>(
      usable_threads(threads), ceil_div(step.rows.count * step.rows.width, kCellsWorthAThread)));
  parallel_for(parts, 1, threads, [&](int64_t part, int64_t /*end*/) {
    vectorized([&] {
      const AddToClusters local = step;
      for (int64_t row = 0; row < local.rows.count; ++row) {
        if (static_cast<uint32_t>(local.labels[row]) % parts != part) continue;
        for (int column = 0; column < local.rows.width; ++column) local(row, column, 0);
      }
    });
  });
}

}  // namespace hotops::pq
