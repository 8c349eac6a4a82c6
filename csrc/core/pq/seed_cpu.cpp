#include <algorithm>
#include <array>
#include <numeric>

#include "core/common/parallel_for.h"
#include "core/common/simd.h"
#include "core/pq/seed.h"

namespace hotops::pq {
namespace {

class SubspaceSeeder {
 public:
  SubspaceSeeder(const Seeding& seeding, int subspace)
      : seeding_(seeding),
        subspace_(subspace),
        count_(seeding.count),
        width_(seeding.shape.width),
        pieces_(seeding.pieces + int64_t{subspace} * width_ * count_),
        nearest_(seeding.nearest + int64_t{subspace} * count_) {}

  void run() {
    const int k = seeding_.shape.k;
    const bool* live = seeding_.live + int64_t{subspace_} * k;
    float* codewords = seeding_.codewords + int64_t{subspace_} * k * width_;
    std::fill_n(nearest_, count_, kFarAway);
    for (int code = 0; code < k; ++code) {
      if (live[code]) add_codeword(codewords + int64_t{code} * width_);
    }
    for (int code = 0; code < k; ++code) {
      if (live[code]) continue;
      float* codeword = codewords + int64_t{code} * width_;
      const int piece = choose_piece(code);
      for (int i = 0; i < width_; ++i) codeword[i] = pieces_[int64_t{i} * count_ + piece];
      add_codeword(codeword);
    }
  }

 private:
  using Tile = std::array<float, kSeedLanes>;

  int tile_size(int first) const { return std::min(kSeedLanes, count_ - first); }

  // Each piece's distance to its nearest codeword, if `point` were added to the codewords.
  void nearest_with(const float* point, int64_t stride, int first, Tile& distances) const {
    const int size = tile_size(first);
    distances.fill(0.f);
    for (int i = 0; i < width_; ++i) {
      const float* values = pieces_ + int64_t{i} * count_ + first;
      const float coordinate = point[i * stride];
      for (int p = 0; p < size; ++p) distances[p] += squared_difference(values[p], coordinate);
    }
    for (int p = 0; p < size; ++p) distances[p] = std::min(nearest_[first + p], distances[p]);
  }

  void add_codeword(const float* codeword) {
    Tile distances;
    for (int first = 0; first < count_; first += kSeedLanes) {
      nearest_with(codeword, 1, first, distances);
      std::copy_n(distances.begin(), tile_size(first), nearest_ + first);
    }
  }

  int choose_piece(int code) const {
    uint32_t largest = 0;
    for (int p = 0; p < count_; ++p) largest = std::max(largest, bits_of(nearest_[p]));
    if (largest == 0) return 0;
    const SeedWeights weights(from_bits(largest));
    const std::array<int, kSeedTrials> trials = draw_trials(code, weights);

    std::array<uint64_t, kSeedTrials> potentials{};
    Tile distances;
    for (int first = 0; first < count_; first += kSeedLanes) {
      const int size = tile_size(first);
      for (int trial = 0; trial < kSeedTrials; ++trial) {
        nearest_with(pieces_ + trials[trial], count_, first, distances);
        for (int p = 0; p < size; ++p) potentials[trial] += weights(distances[p]);
      }
    }
    return trials[std::min_element(potentials.begin(), potentials.end()) - potentials.begin()];
  }

  std::array<int, kSeedTrials> draw_trials(int code, SeedWeights weights) const {
    std::array<uint64_t, kSeedLanes + 1> starts{};
    for (int first = 0; first < count_; first += kSeedLanes) {
      const int size = tile_size(first);
      for (int lane = 0; lane < size; ++lane) starts[lane + 1] += weights(nearest_[first + lane]);
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());

    std::array<int, kSeedTrials> trials{};
    for (int trial = 0; trial < kSeedTrials; ++trial) {
      const uint64_t target = seeding_.draw(subspace_, code, trial, starts.back());
      const auto lane = std::upper_bound(starts.begin(), starts.end(), target) - starts.begin() - 1;
      trials[trial] = piece_in_lane(nearest_, weights, lane, target - starts[lane]);
    }
    return trials;
  }

  const Seeding& seeding_;
  int subspace_;
  int count_;
  int width_;
  const float* pieces_;
  float* nearest_;
};

}  // namespace

void seed_cpu(const Seeding& seeding, int threads) {
  parallel_for(seeding.shape.m, 1, threads, [&](int64_t subspace, int64_t /*end*/) {
    vectorized([&] { SubspaceSeeder(seeding, static_cast<int>(subspace)).run(); });
  });
}

}  // namespace hotops::pq
