#include "core/pq/vector_steps.h"

#include "core/common/parallel_for.h"
#include "core/common/simd.h"

namespace hotops::pq {

template <class T>
void normalize_cpu(const Normalize<T>& step, int threads) {
  constexpr int kSums = Normalize<T>::kSums;
  const int64_t grain = ceil_div<int64_t>(1 << 16, step.width);
  parallel_for(step.count, grain, threads, [&](int64_t begin, int64_t end) {
    vectorized([&] {
      const Normalize<T> local = step;
      for (int64_t row = begin; row < end; ++row) {
        const double scale = local.safe_scale(local.largest(row, 0, 1));
        double sums[kSums] = {};
        for (int first = 0; first + kSums <= local.width; first += kSums) {
          for (int i = 0; i < kSums; ++i) sums[i] += local.square(row, first + i, scale);
        }
        local.finish(row, scale, sums, 0, 1);
      }
    });
  });
}

template void normalize_cpu(const Normalize<float>&, int);
template void normalize_cpu(const Normalize<double>&, int);

// Each thread takes whole clusters, so the sums need no copies.
void add_to_clusters_cpu(const AddToClusters& step, int threads) {
  constexpr int64_t kCellsWorthAThread = 1 << 15;
  const auto parts = static_cast<uint32_t>(std::min<int64_t>(
      usable_threads(threads), ceil_div(step.rows.count * step.rows.width, kCellsWorthAThread)));
  parallel_for(parts, 1, threads, [&](int64_t part, int64_t /*end*/) {
    vectorized([&] {
      const AddToClusters local = step;
      const auto add = [&](int64_t row, int32_t label, double sign) {
        if (static_cast<uint32_t>(label) % parts != part) return;
        int64_t* sums = local.sums + int64_t{label} * local.rows.width;
        for (int i = 0; i < local.rows.width; ++i) {
          sums[i] += AddToClusters::term(local.rows[row][i], sign * local.scales[i]);
        }
      };
      for (int64_t row = 0; row < local.rows.count; ++row) {
        if (local.old_labels != nullptr) {
          if (local.old_labels[row] == local.labels[row]) continue;
          add(row, local.old_labels[row], -1);  // Rounding to even is symmetric.
        }
        add(row, local.labels[row], 1);
      }
    });
  });
}

void tally_cpu(const Tally& step) {
  for (int64_t row = 0; row < step.count; ++row) {
    const float distance = step.distances[row];
    int64_t* counts = step.counts + 2 * int64_t{step.labels[row]};
    counts[0] += 1;
    counts[1] += distance == 0 ? 1 : 0;
    step.significands[Tally::exponent(distance)] += Tally::significand(distance);
  }
}

}  // namespace hotops::pq
