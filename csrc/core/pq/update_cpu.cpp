#include <algorithm>
#include <array>

#include "core/common/parallel_for.h"
#include "core/common/simd.h"
#include "core/pq/update.h"

namespace hotops::pq {
namespace {

constexpr int64_t kCoordinatesPerTask = 256;

template <class Count>
void update_coordinate(const CenterUpdate<Count>& update, int64_t coordinate) {
  const int k = update.k;
  const Count* counts = update.histogram + coordinate * k;
  std::array<double, kMaxCodewords> costs{};
  bool has_members = false;
  for (int member = 0; member < k; ++member) {
    if (counts[member] == 0) continue;
    has_members = true;
    const auto count = static_cast<double>(counts[member]);
    const float* distances = update.table_of(coordinate) + member * k;
    for (int code = 0; code < k; ++code) costs[code] += product(count, double{distances[code]});
  }
  if (!has_members) return;
  update.centers[coordinate] = std::min_element(costs.begin(), costs.begin() + k) - costs.begin();
}

}  // namespace

template <class Count>
void update_centers_cpu(const CenterUpdate<Count>& update, int threads) {
  parallel_for(update.count * update.m, kCoordinatesPerTask, threads,
               [&](int64_t begin, int64_t end) {
                 vectorized([&] {
                   for (int64_t at = begin; at < end; ++at) update_coordinate(update, at);
                 });
               });
}

template void update_centers_cpu(const CenterUpdate<int32_t>&, int);
template void update_centers_cpu(const CenterUpdate<int64_t>&, int);

}  // namespace hotops::pq
