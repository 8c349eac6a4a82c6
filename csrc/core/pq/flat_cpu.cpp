#include "core/pq/flat_cpu.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "core/common/parallel_for.h"
#include "core/common/simd.h"

namespace hotops::pq {
namespace {

// A block of rows and a group of panels stay in the L2 cache, and a tile of rows in L1.
constexpr int64_t kBlockRows = 16 * kTileRows;
constexpr int64_t kGroupBytes = 256 << 10;
constexpr size_t kMostCandidates = 1 << 14;
constexpr int kPairsAtOnce = 8;
constexpr float kNever = std::numeric_limits<float>::quiet_NaN();

// Rounding each value to an integer adds at most sqrt(width) / 2 to this.
double int16_length(int width) { return 32760 - std::sqrt(width) / 2; }

struct Int16Vector {
  float norm;   // the squared length
  float scale;  // of the integers
};

bool is_searchable(const float* vector, int width) {
  uint32_t largest = 0;
  for (int i = 0; i < width; ++i) largest = std::max(largest, bits_of(vector[i]) & 0x7fffffff);
  return from_bits(largest) <= largest_flat_value(width);
}

Int16Vector round_to_int16(const float* vector, const float* origin, int width, int16_t* out) {
  std::array<double, 16> sums{};
  int first = 0;
  const auto add = [&](int lane) {
    const double value = vector[first + lane] - origin[first + lane];
    sums[lane] += value * value;
  };
  for (; first + 16 <= width; first += 16) {
    for (int lane = 0; lane < 16; ++lane) add(lane);
  }
  for (int lane = 0; first + lane < width; ++lane) add(lane);
  double norm = 0;
  for (const double sum : sums) norm += sum;

  // A shorter vector counts as zero, which the bounds' slack covers.
  const double scale = norm > 0x1p-200 ? std::sqrt(norm) / int16_length(width) : 0;
  const auto factor = static_cast<float>(scale > 0 ? 1 / scale : 0);
  for (int i = 0; i < width; ++i) {
    // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
    out[i] = static_cast<int16_t>(bits_of((vector[i] - origin[i]) * factor + 0x1.8p23F));
  }
  return {static_cast<float>(norm), static_cast<float>(scale)};
}

// A sum in index order waits for each addition, so this interleaves the sums of several pairs.
void measure(const Vectors& rows, const Vectors& vectors, std::span<Neighbour> pairs) {
  constexpr int kColumns = 64;
  for (size_t start = 0; start < pairs.size(); start += kPairsAtOnce) {
    const auto some = pairs.subspan(start, std::min<size_t>(kPairsAtOnce, pairs.size() - start));
    float sums[kPairsAtOnce] = {};
    float squares[kPairsAtOnce][kColumns] = {};
    for (int first = 0; first < rows.width; first += kColumns) {
      const int columns = std::min(kColumns, rows.width - first);
      for (size_t p = 0; p < some.size(); ++p) {
        const float* x = rows[some[p].row] + first;
        const float* v = vectors[some[p].vector] + first;
        for (int i = 0; i < columns; ++i) squares[p][i] = squared_difference(x[i], v[i]);
      }
      for (int i = 0; i < columns; ++i) {
#pragma GCC unroll 8
        for (int p = 0; p < kPairsAtOnce; ++p) sums[p] += squares[p][i];
      }
    }
    for (size_t p = 0; p < some.size(); ++p) some[p].distance = sums[p];
  }
}

// Puts `value` among the sorted values that start at `smallest`, if it is below the last of them.
template <class T>
void keep_smallest(T* smallest, int count, T value) {
  int place = count - 1;
  if (!(value < smallest[place])) return;
  for (; place > 0 && value < smallest[place - 1]; --place) smallest[place] = smallest[place - 1];
  smallest[place] = value;
}

int64_t block_rows(int64_t rows, int threads) {
  const int64_t tiles = ceil_div<int64_t>(rows, int64_t{kTileRows} * usable_threads(threads));
  return std::clamp<int64_t>(tiles * kTileRows, kTileRows, kBlockRows);
}

}  // namespace

void measure_pairs_cpu(const Vectors& rows, const Vectors& vectors, const int64_t* pairs,
                       int64_t count, float* distances) {
  std::vector<Neighbour> all(count);
  for (int64_t i = 0; i < count; ++i) all[i] = {row_of_pair(pairs[i]), vector_of_pair(pairs[i]), 0};
  measure(rows, vectors, all);
  std::ranges::transform(all, distances, &Neighbour::distance);
}

// The search of one block of rows. A pair's lower bound is its score plus its row's offset.
class FlatCpu::Block {
 public:
  Block(const FlatCpu& index, const Vectors& rows, float radius)
      : index_(index), rows_(rows), values_(kBlockRows * index.pairs_ * 2) {
    limits_.fill(kNever);
    for (int row = 0; row < rows.count; ++row) {
      if (!is_searchable(rows[row], rows.width)) continue;
      const auto [norm, scale] = round_to_int16(rows[row], index.origin_, rows.width, values(row));
      const float error = index.error_.share * norm + index.error_.slack;
      scales_[row] = 2 * scale;
      margins_[row] = 2 * error;
      limits_[row] = radius - (norm - error);
    }
  }

  // Calls accept(row, vector, distance) on each pair that the bounds can't rule out. With a
  // positive `count`, that includes each row's `count` nearest vectors.
  template <class Accept>
  void search(int count, const Accept& accept) {
    const TileKernel kernel = tile_kernels().back();
    const int pairs = index_.pairs_;
    const int64_t group = ceil_div<int64_t>(kGroupBytes, pairs * int64_t{sizeof(PanelPair)});
    count_ = count;
    upper_bounds_.assign(rows_.count * count, kInfinity);
    TileScores tile;
    for (int64_t first_panel = 0; first_panel < index_.panels_; first_panel += group) {
      const int64_t end_panel = std::min(first_panel + group, index_.panels_);
      for (int row = 0; row < rows_.count; row += kTileRows) {
        for (int64_t panel = first_panel; panel < end_panel; ++panel) {
          const auto vector = static_cast<int32_t>(panel * kPanelVectors);
          kernel({pairs, values(row), &scales_[row], &limits_[row],
                  index_.values_[panel * pairs].values[0], &index_.scales_[vector],
                  &index_.offsets_[vector]},
                 tile);
          for (int r = 0; r < kTileRows; ++r) {
            if (tile.hits[r] != 0) consider(row + r, vector, tile.scores[r], tile.hits[r]);
          }
          if (candidates_.size() >= kMostCandidates) check_candidates(accept);
        }
      }
    }
    check_candidates(accept);
  }

 private:
  int16_t* values(int row) { return &values_[int64_t{row} * index_.pairs_ * 2]; }

  void consider(int row, int32_t first_vector, const float* scores, uint32_t hits) {
    for (; hits != 0; hits &= hits - 1) {
      const int place = std::countr_zero(hits);
      const float score = scores[place];
      if (score > limits_[row]) continue;
      const int32_t vector = first_vector + place;
      candidates_.push_back({row, vector, score});
      if (count_ == 0) continue;
      float* smallest = &upper_bounds_[int64_t{row} * count_];
      keep_smallest(smallest, count_, score + index_.margins_[vector] + margins_[row]);
      limits_[row] = smallest[count_ - 1];
    }
  }

  template <class Accept>
  void check_candidates(const Accept& accept) {
    // Until it is measured, a candidate's `distance` is its score.
    std::erase_if(candidates_, [&](const Neighbour& x) { return x.distance > limits_[x.row]; });
    measure(rows_, index_.vectors_, candidates_);
    for (const auto& [row, vector, distance] : candidates_) accept(row, vector, distance);
    candidates_.clear();
  }

  const FlatCpu& index_;
  Vectors rows_;
  int count_ = 0;
  std::vector<int16_t> values_;
  std::array<float, kBlockRows> scales_{};
  std::array<float, kBlockRows> margins_{};
  std::array<float, kBlockRows> limits_{};  // on the scores
  std::vector<float> upper_bounds_;         // [rows, count]: the smallest, less the row's offset
  std::vector<Neighbour> candidates_;
};

FlatCpu::FlatCpu(const Vectors& vectors, const float* origin, int threads)
    : vectors_(vectors),
      origin_(origin),
      pairs_(ceil_div(vectors.width, 2)),
      panels_(ceil_div<int64_t>(vectors.count, kPanelVectors)),
      error_(DistanceError::of(
          vectors.width, std::sqrt(vectors.width) / 2 / int16_length(vectors.width) + 0x1p-21)),
      values_(panels_ * pairs_),
      scales_(panels_ * kPanelVectors),
      offsets_(scales_.size(), kNever),
      margins_(scales_.size()) {
  const int64_t grain = kPanelVectors * ceil_div(2048, pairs_);
  parallel_for(vectors.count, grain, threads, [&](int64_t begin, int64_t end) {
    std::vector<int16_t> rounded(2 * static_cast<size_t>(pairs_));
    vectorized([&] {
      for (int64_t v = begin; v < end; ++v) {
        const auto [norm, scale] =
            round_to_int16(vectors[v], origin, vectors.width, rounded.data());
        scales_[v] = scale;
        offsets_[v] = norm - error_.share * norm;
        margins_[v] = 2 * error_.share * norm;
        PanelPair* panel = &values_[v / kPanelVectors * pairs_];
        for (int pair = 0; pair < pairs_; ++pair) {
          std::copy_n(&rounded[2 * pair], 2, panel[pair].values[v % kPanelVectors]);
        }
      }
    });
  });
}

void FlatCpu::nearest(const Vectors& rows, int count, int32_t* labels, float* distances,
                      int threads) const {
  parallel_for(rows.count, block_rows(rows.count, threads), threads,
               [&](int64_t begin, int64_t end) {
                 std::vector<uint64_t> best((end - begin) * count, nearness_key(kInfinity, 0));
                 vectorized([&] {
                   Block(*this, {rows[begin], end - begin, rows.width}, kInfinity)
                       .search(count, [&](int64_t row, int32_t vector, float distance) {
                         keep_smallest(&best[row * count], count, nearness_key(distance, vector));
                       });
                 });
                 for (size_t i = 0; i < best.size(); ++i) {
                   labels[begin * count + i] = static_cast<int32_t>(best[i]);
                   distances[begin * count + i] = from_bits(best[i] >> 32);
                 }
               });
}

std::vector<Neighbour> FlatCpu::within(const Vectors& rows, float radius, int threads) const {
  const int64_t grain = block_rows(rows.count, threads);
  std::vector<std::vector<Neighbour>> parts(ceil_div(rows.count, grain));
  parallel_for(rows.count, grain, threads, [&](int64_t begin, int64_t end) {
    std::vector<Neighbour>& part = parts[begin / grain];
    vectorized([&] {
      Block(*this, {rows[begin], end - begin, rows.width}, radius)
          .search(0, [&](int64_t row, int32_t vector, float distance) {
            if (distance <= radius) part.push_back({begin + row, vector, distance});
          });
    });
    // Each row's vectors are already in order.
    std::ranges::stable_sort(part, {}, &Neighbour::row);
  });
  std::vector<Neighbour> all;
  for (const auto& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

}  // namespace hotops::pq
