// Greedy k-means++: each new codeword is the best of a few pieces, drawn in proportion to their
// distance from the codewords so far. Integer weights make the sums independent of their order.
#pragma once

#include "core/common/philox.h"
#include "core/pq/views.h"

namespace hotops::pq {

inline constexpr int kMaxSeedPieces = 1 << 16;
inline constexpr int kSeedTrials = 8;
// A draw walks the pieces lane by lane; piece i is in lane i % kSeedLanes.
inline constexpr int kSeedLanes = 1024;
// Every piece's distance before the first codeword, which makes the first draw uniform.
inline constexpr float kFarAway = std::numeric_limits<float>::max();

struct Seeding {
  Shape shape;
  int count;
  const float* pieces;  // [m, width, count]
  const bool* live;     // [m, k]: the codewords to keep
  uint64_t seed;
  uint32_t round;
  int first_subspace;  // keys the random draws when a call seeds only some of the subspaces
  float* codewords;    // [m, k, width]
  float* nearest;      // [m, count]: scratch
  float* trials;       // [m, width, kSeedTrials]: scratch

  // A random number below `total`, which must be positive.
  HOTOPS_HOST_DEVICE uint64_t draw(int subspace, int code, int trial, uint64_t total) const {
    // The top bit keeps these draws apart from those of rows.
    const uint64_t series = uint64_t{1} << 63 | uint64_t{round} << 32 | (first_subspace + subspace);
    const PhiloxBits bits = philox(seed, code * kSeedTrials + trial, series);
    return (uint64_t{bits.words[0]} << 32 | bits.words[1]) % total;
  }
};

// Turns distances up to `largest` into integers of at most 2^24, which are 0 only for distance 0.
class SeedWeights {
 public:
  HOTOPS_HOST_DEVICE explicit SeedWeights(float largest) {
    const int exponent = 127 + 23 - (static_cast<int>(bits_of(largest) >> 23) - 127);
    scale_ = from_bits((exponent < 254 ? exponent : 254) << 23);
  }

  HOTOPS_HOST_DEVICE uint32_t operator()(float distance) const {
    return static_cast<int32_t>(product(distance, scale_)) + (bits_of(distance) != 0 ? 1 : 0);
  }

 private:
  float scale_;
};

static_assert(kMaxSeedPieces / kSeedLanes <= 128, "a lane's weights must sum within 32 bits");

// The first piece of `lane` at which the lane's cumulative weight exceeds `target`.
HOTOPS_HOST_DEVICE int piece_in_lane(const float* nearest, SeedWeights weights, int lane,
                                     uint64_t target) {
  int piece = lane;
  for (; target >= weights(nearest[piece]); piece += kSeedLanes) target -= weights(nearest[piece]);
  return piece;
}

void seed_cpu(const Seeding& seeding, int threads);
void seed_cuda(const Seeding& seeding, Stream stream);

}  // namespace hotops::pq
