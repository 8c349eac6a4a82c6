#include "core/pq/int16_tile.h"

#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "core/common/simd.h"

namespace hotops::pq {
namespace {

const int16_t* pair_of(const Int16Tile& tile, int row, int pair) {
  return tile.rows + 2 * (int64_t{row} * tile.pairs + pair);
}

void score_portably(const Int16Tile& tile, TileScores& out) {
  for (int row = 0; row < kTileRows; ++row) {
    int32_t dots[kPanelVectors] = {};
    const int16_t* panel = tile.panel;
    for (int pair = 0; pair < tile.pairs; ++pair, panel += 2 * kPanelVectors) {
      const int16_t* x = pair_of(tile, row, pair);
      for (int v = 0; v < kPanelVectors; ++v)
        dots[v] += x[0] * panel[2 * v] + x[1] * panel[2 * v + 1];
    }
    out.hits[row] = 0;
    for (int v = 0; v < kPanelVectors; ++v) {
      const float score =
          tile.offsets[v] - static_cast<float>(dots[v]) * tile.scales[v] * tile.row_scales[row];
      out.scores[row][v] = score;
      out.hits[row] |= uint32_t{score <= tile.limits[row]} << v;
    }
  }
}

#ifdef __x86_64__
int32_t packed_pair(const Int16Tile& tile, int row, int pair) {
  int32_t both = 0;
  std::memcpy(&both, pair_of(tile, row, pair), sizeof(both));
  return both;
}

HOTOPS_AVX2 void score_with_avx2(const Int16Tile& tile, TileScores& out) {
  constexpr int kRows = 2, kParts = kPanelVectors / 8;
  for (int first = 0; first < kTileRows; first += kRows) {
    __m256i dots[kRows][kParts] = {};
    const auto* panel = reinterpret_cast<const __m256i*>(tile.panel);
    for (int pair = 0; pair < tile.pairs; ++pair, panel += kParts) {
#pragma GCC unroll 2
      for (int r = 0; r < kRows; ++r) {
        const __m256i x = _mm256_set1_epi32(packed_pair(tile, first + r, pair));
#pragma GCC unroll 4
        for (int part = 0; part < kParts; ++part) {
          const __m256i products = _mm256_madd_epi16(x, _mm256_loadu_si256(panel + part));
          dots[r][part] = _mm256_add_epi32(dots[r][part], products);
        }
      }
    }
#pragma GCC unroll 2
    for (int r = 0; r < kRows; ++r) {
      const int row = first + r;
      const __m256 limit = _mm256_set1_ps(tile.limits[row]);
      uint32_t hits = 0;
#pragma GCC unroll 4
      for (int part = 0; part < kParts; ++part) {
        const __m256 scaled =
            _mm256_cvtepi32_ps(dots[r][part]) * _mm256_loadu_ps(tile.scales + 8 * part);
        const __m256 scores =
            _mm256_loadu_ps(tile.offsets + 8 * part) - scaled * tile.row_scales[row];
        _mm256_storeu_ps(out.scores[row] + 8 * part, scores);
        const uint32_t within = _mm256_movemask_ps(_mm256_cmp_ps(scores, limit, _CMP_LE_OQ));
        hits |= within << (8 * part);
      }
      out.hits[row] = hits;
    }
  }
}

HOTOPS_AVX512_VNNI void score_with_vnni(const Int16Tile& tile, TileScores& out) {
  constexpr int kParts = kPanelVectors / 16;
  __m512i dots[kTileRows][kParts] = {};
  const auto* panel = reinterpret_cast<const __m512i*>(tile.panel);
  for (int pair = 0; pair < tile.pairs; ++pair, panel += kParts) {
    const __m512i parts[kParts] = {_mm512_loadu_si512(panel), _mm512_loadu_si512(panel + 1)};
#pragma GCC unroll 12
    for (int row = 0; row < kTileRows; ++row) {
      const __m512i x = _mm512_set1_epi32(packed_pair(tile, row, pair));
#pragma GCC unroll 2
      for (int part = 0; part < kParts; ++part) {
        // With the intrinsic, GCC copies each accumulator to another register and back.
        asm("vpdpwssd %2, %1, %0" : "+v"(dots[row][part]) : "v"(x), "v"(parts[part]));
      }
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < kTileRows; ++row) {
    const __m512 limit = _mm512_set1_ps(tile.limits[row]);
    uint32_t hits = 0;
#pragma GCC unroll 2
    for (int part = 0; part < kParts; ++part) {
      const __m512 scaled =
          __builtin_convertvector(reinterpret_cast<__v16si>(dots[row][part]), __m512) *
          _mm512_loadu_ps(tile.scales + 16 * part);
      const __m512 scores =
          _mm512_loadu_ps(tile.offsets + 16 * part) - scaled * tile.row_scales[row];
      _mm512_storeu_ps(out.scores[row] + 16 * part, scores);
      hits |= uint32_t{_mm512_cmp_ps_mask(scores, limit, _CMP_LE_OQ)} << (16 * part);
    }
    out.hits[row] = hits;
  }
}
#endif

}  // namespace

std::vector<TileKernel> tile_kernels() {
  std::vector<TileKernel> kernels{score_portably};
#ifdef __x86_64__
  if (use_avx2()) kernels.push_back(score_with_avx2);
  if (use_avx512_vnni()) kernels.push_back(score_with_vnni);
#endif
  return kernels;
}

}  // namespace hotops::pq
