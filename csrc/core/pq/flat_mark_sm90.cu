// The flat index's fast pass: the GEMM, with epilogues that keep a bit or a bound of the scores.
//
// At width 128 the tensor cores leave time for only 8 instructions a score, and marking takes 4:
// the score, its minimum, the difference from the limit, and a shift that collects the signs.
#include <bit>
#include <cfloat>

#include "core/common/divisor.h"
#include "core/gemm/kernel.cuh"
#include "core/pq/flat_cuda.h"

namespace hotops::pq {
namespace {

using TileShape = gemm::Cooperative;
static_assert(TileShape::kColumns == kTileVectors);

// The order of gemm::BandScheduler for one group, in a tenth of its instructions: a narrow tile
// takes only a microsecond. A cluster has a pair of tiles, one above the other.
class PairScheduler {
 public:
  explicit PairScheduler(const gemm::Problem& problem)
      : rows_(problem.m),
        steps_(ceil_div(problem.k, gemm::kStepDepth)),
        column_tiles_(problem.n / kTileVectors),
        by_column_tiles_(column_tiles_) {
    const auto height = static_cast<unsigned>(ceil_div(rows_, kPairRows));
    band_bits_ = std::bit_width(std::min(height, kBandPairs) - 1);
    pairs_ = ceil_div(height, 1U << band_bits_) * column_tiles_ << band_bits_;
  }

  [[nodiscard]] int64_t most_clusters() const { return pairs_; }

  struct Cursor {
    unsigned pair = blockIdx.x / gemm::kClusterBlocks;
  };

  __device__ bool next(Cursor& at, gemm::Tile& tile) const {
    int top = 0;
    do {
      if (at.pair >= pairs_) return false;
      const unsigned strip = at.pair >> band_bits_;
      const unsigned band = by_column_tiles_.narrow_quotient(strip);
      top = ((band << band_bits_) + at.pair - (strip << band_bits_)) * kPairRows;
      tile.n = (strip - band * column_tiles_) * kTileVectors;
      at.pair += gridDim.x / gemm::kClusterBlocks;
    } while (top >= rows_);
    tile.group = 0;
    tile.window = {0, rows_};
    tile.result_row = tile.m = top + blockIdx.x % gemm::kClusterBlocks * gemm::kTileRows;
    tile.rows = max(0, min(rows_ - tile.m, gemm::kTileRows));
    tile.steps = steps_;
    tile.shares_b = true;
    return true;
  }

 private:
  static constexpr int kPairRows = gemm::kClusterBlocks * gemm::kTileRows;
  static constexpr unsigned kBandPairs = 8;

  int rows_;
  int steps_;
  unsigned column_tiles_;
  Divisor by_column_tiles_;
  unsigned band_bits_ = 0;
  unsigned pairs_ = 0;
};

// The scores of one row with the thread's group of vectors.
struct GroupScores {
  float values[kGroupVectors];
  float error;  // With the row's norm added, each is within this of the exact float32 distance.
  float norm;
  int64_t row;
  int64_t tile;
  int group;
  bool exists;

  __device__ float least(int first, int count) const {
    float partial[4] = {values[first], values[first + 1], values[first + 2], values[first + 3]};
#pragma unroll
    for (int i = 4; i < count; ++i) partial[i % 4] = fminf(partial[i % 4], values[first + i]);
    return fminf(fminf(partial[0], partial[1]), fminf(partial[2], partial[3]));
  }

  __device__ uint64_t below(float limit) const {
    uint32_t halves[2] = {};
#pragma unroll
    for (int i = kGroupVectors / 2 - 1; i >= 0; --i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        halves[half] = __funnelshift_l(bits_of(values[half * 32 + i] - limit), halves[half], 1);
      }
    }
    return uint64_t{halves[1]} << 32 | halves[0];
  }
};

__device__ __forceinline__ float least_of_row(float value) {
  for (int step = 1; step < kTileGroups; step *= 2) {
    value = fminf(value, __shfl_xor_sync(~0U, value, step));
  }
  return value;
}

struct MarkNearest {
  Candidates out;

  __device__ float preload(int64_t /*row*/) const { return 0; }

  __device__ void operator()(const GroupScores& scores, float /*preloaded*/, int64_t rows) const {
    const float least = scores.least(0, kGroupVectors);
    const TileBounds bounds{least_of_row(least - scores.error), least_of_row(least + scores.error)};
    const uint64_t mask = scores.below(bounds.upper + scores.error);
    const int64_t slot = scores.tile * rows + scores.row;
    if (scores.exists) out.masks[slot * kTileGroups + scores.group] = mask;
    if (scores.exists && scores.group == 0) out.bounds[slot] = bounds;
  }
};

struct MarkWithin {
  const float* radii;
  uint64_t* masks;

  __device__ float preload(int64_t row) const { return __ldg(radii + row); }

  __device__ void operator()(const GroupScores& scores, float radius, int64_t rows) const {
    // A finite limit leaves the padding out.
    const uint64_t mask = scores.below(fminf(radius - scores.norm + scores.error, FLT_MAX));
    const int64_t slot = scores.tile * rows + scores.row;
    if (scores.exists) masks[slot * kTileGroups + scores.group] = mask;
  }
};

struct BoundDistances {
  float* bounds;
  int64_t tiles;

  __device__ float preload(int64_t /*row*/) const { return 0; }

  __device__ void operator()(const GroupScores& scores, float /*preloaded*/,
                             int64_t /*rows*/) const {
    struct alignas(16) OfGroup {
      float values[kGroupVectors / kVectorsInABound];
    } upper;
#pragma unroll
    for (int i = 0; i < kGroupVectors / kVectorsInABound; ++i) {
      upper.values[i] =
          scores.least(i * kVectorsInABound, kVectorsInABound) + scores.error + scores.norm;
    }
    const int64_t slot = (scores.row * tiles + scores.tile) * kTileGroups + scores.group;
    if (scores.exists) reinterpret_cast<OfGroup*>(bounds)[slot] = upper;
  }
};

// Turns the dot products into scores, and calls `keep` for each of a thread's two rows.
template <class Keep>
struct ScoreEpilogue {
  RoundedRows rows;
  ArrangedVectors vectors;
  Keep keep;

  struct Preloaded {
    float norms[kGroupVectors];
    Rounding group;
    Rounding rows[2];
    float kept[2];
  };

  __device__ static int own_group() { return threadIdx.x % kTileGroups; }

  __device__ static int own_row(int i) {
    return threadIdx.x / kWarpSize * 16 + 8 * i + threadIdx.x % kWarpSize / kTileGroups;
  }

  // Not as 16 bytes: the register of the unused value would be reused, which waits for the load.
  __device__ static Rounding read(const Rounding* from) {
    const float2 first = __ldg(reinterpret_cast<const float2*>(from));
    return {.scale = first.x, .length = first.y, .residual = __ldg(&from->residual)};
  }

  __device__ Preloaded preload(const gemm::Tile& tile) const {
    Preloaded own;
    const float* first = vectors.norms + tile.n + vectors.norm_slot(own_group(), 0);
#pragma unroll
    for (int i = 0; i < kGroupVectors; i += 4) {
      const float4 norms = __ldg(reinterpret_cast<const float4*>(first + vectors.norm_slot(0, i)));
      memcpy(own.norms + i, &norms, sizeof(norms));
    }
    own.group = read(vectors.groups + tile.n / kGroupVectors + own_group());
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = min(tile.m + own_row(i), static_cast<int>(rows.count) - 1);
      own.rows[i] = read(rows.roundings + row);
      own.kept[i] = keep.preload(row);
    }
    return own;
  }

  // The terms are for rounding x, rounding v, the tensor cores' sums (which truncate), the float32
  // sums of the norms and of the exact distance, and underflow. The factors have room for the
  // roundings of this formula, of its inputs and of its uses.
  __device__ float error(const Rounding& x, const Rounding& v) const {
    const auto terms = static_cast<float>(rows.width + 32);
    const float of_dot = (x.residual + terms * 0x1p-23F * x.length) * (v.length + v.residual) +
                         x.length * v.residual;
    const float longest = x.length + v.length;
    return 2.02F * of_dot + terms * 0x1.2p-24F * longest * longest + terms * 0x1p-123F;
  }

  __device__ void operator()(const gemm::Tile& tile, const gemm::Accumulators<TileShape>& dots,
                             const Preloaded& own) const {
    // The second warpgroup starts when the first has finished, so each one's epilogue runs under
    // the other's wgmmas.
    const bool is_first = gemm::uniform(threadIdx.x / gemm::kWarpgroupSize) == 0;
    const float group_scale = is_first || meet_other_warpgroup() ? own.group.scale : 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Rounding& x = own.rows[i];
      GroupScores scores{.error = error(x, own.group),
                         .norm = x.length * x.length,
                         .row = tile.m + own_row(i),
                         .tile = static_cast<unsigned>(tile.n) / kTileVectors,
                         .group = own_group(),
                         .exists = own_row(i) < tile.rows};
      const float factor = -2 * x.scale * group_scale;
#pragma unroll
      for (int member = 0; member < kGroupVectors; ++member) {
        const float dot = dots.sums[0][4 * (member / 2) + 2 * i + member % 2];
        scores.values[member] = fmaf(dot, factor, own.norms[member]);
      }
      keep(scores, own.kept[i], rows.count);
    }
    if (is_first) meet_other_warpgroup();
  }

  // Returns true. Arithmetic that depends on that result can't be moved in front of the barrier.
  __device__ static bool meet_other_warpgroup() {
    uint32_t arrived = 0;
    asm volatile("barrier.red.popc.aligned.u32 %0, 1, %1, 1;"
                 : "=r"(arrived)
                 : "n"(2 * gemm::kWarpgroupSize)
                 : "memory");
    return arrived != 0;
  }
};

template <class Keep>
void launch_scores(const RoundedRows& rows, const ArrangedVectors& vectors, const Keep& keep,
                   Stream stream) {
  const int width = rounded_width(rows.width);
  const gemm::Problem problem{.type = DType::kFloat16,
                              .layout = gemm::Layout::kNT,
                              .m = static_cast<int>(rows.count),
                              .n = static_cast<int>(vectors.tiles() * kTileVectors),
                              .k = width,
                              .a = {rows.values, width},
                              .b = {vectors.values, width}};
  gemm::launch_gemm<__half, TileShape, gemm::Layout::kNT>(
      problem, PairScheduler(problem), ScoreEpilogue<Keep>{rows, vectors, keep}, stream);
}

}  // namespace

void mark_nearest_cuda(const RoundedRows& rows, const ArrangedVectors& vectors,
                       const Candidates& candidates, Stream stream) {
  launch_scores(rows, vectors, MarkNearest{candidates}, stream);
}

void mark_within_cuda(const RoundedRows& rows, const ArrangedVectors& vectors, const float* radii,
                      uint64_t* masks, Stream stream) {
  launch_scores(rows, vectors, MarkWithin{radii, masks}, stream);
}

void bound_distances_cuda(const RoundedRows& rows, const ArrangedVectors& vectors, float* bounds,
                          Stream stream) {
  launch_scores(rows, vectors, BoundDistances{bounds, vectors.tiles()}, stream);
}

}  // namespace hotops::pq
