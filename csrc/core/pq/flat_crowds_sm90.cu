// The second pass, for rows with many candidates. See Crowds in flat_cuda.h.
//
// A warp moves 32 rows of one crowd, and their candidates, by the mean of those rows. The shorter
// vectors give far tighter bounds. They are multiplied as TF32, which needs no scale.
#include "core/common/mma.cuh"
#include "core/pq/flat_choose.cuh"

namespace hotops::pq {
namespace {

constexpr int kSortingThreads = 256;
// A quad of lanes loads 16 columns of every 8th row and of every 8th vector.
constexpr int kQuads = 8, kQuadLanes = 4;
constexpr int kQuadRows = Crowds::kRowsAtOnce / kQuads, kQuadVectors = kGroupVectors / kQuads;

// The crowds may come in any order.
__global__ void __launch_bounds__(kSortingThreads) place_crowds_kernel(Crowds crowds) {
  const int64_t crowd = int64_t{blockIdx.x} * kSortingThreads + threadIdx.x;
  const int size = crowd < crowds.count() ? crowds.starts[crowd] : 0;
  if (size == 0) return;
  const int padded = ceil_div(size, Crowds::kRowsAtOnce) * Crowds::kRowsAtOnce;
  const int start = crowds.starts[crowd] = atomicAdd(crowds.starts + crowds.count(), padded);
  for (int i = size; i < padded; ++i) crowds.rows[start + i] = -1;
}

__global__ void __launch_bounds__(kSortingThreads)
    list_crowds_kernel(const __grid_constant__ NearestSearch search) {
  const Crowds& crowds = search.crowds;
  if (crowds.starts[crowds.count()] == 0) return;
  for (int row = blockIdx.x * kSortingThreads + threadIdx.x; row < search.rows.count;
       row += gridDim.x * kSortingThreads) {
    const int crowd = ~search.labels[row];
    if (crowd >= 0) crowds.rows[crowds.starts[crowd] + bits_of(search.distances[row])] = row;
  }
}

// Subtracts the origin, adds the squares to `norm`, and rounds to TF32.
__device__ __forceinline__ uint4 moved_to_tf32(float4 values, float4 origin, float& norm) {
  const auto move = [&](float value) {
    norm = fmaf(value, value, norm);
    return (bits_of(value) + 0x1000) & 0xffffe000;
  };
  return {move(values.x - origin.x), move(values.y - origin.y), move(values.z - origin.z),
          move(values.w - origin.w)};
}

// For 16 columns of two rows and a vector. Both operands put the columns in the same order.
__device__ __forceinline__ void multiply_tf32(float (&first)[2], float (&second)[2], uint4 x0,
                                              uint4 x1, uint4 v) {
  Floats<4> sums{first[0], first[1], second[0], second[1]};
  sums = multiply_add<float>({x0.x, x1.x, x0.y, x1.y}, {v.x, v.y}, sums);
  sums = multiply_add<float>({x0.z, x1.z, x0.w, x1.w}, {v.z, v.w}, sums);
  first[0] = sums[0];
  first[1] = sums[1];
  second[0] = sums[2];
  second[1] = sums[3];
}

// Of the warp's rows. All quads get the same bits.
__device__ __forceinline__ float4 mean_of_rows(const float4 (&x)[kQuadRows]) {
  const auto mean = [&](float float4::*column) {
    float sum = (x[0].*column + x[1].*column) + (x[2].*column + x[3].*column);
    for (int step = kQuadLanes; step < kWarpSize; step *= 2) sum += __shfl_xor_sync(~0U, sum, step);
    return __fmul_rn(sum, 1.F / Crowds::kRowsAtOnce);
  };
  return {mean(&float4::x), mean(&float4::y), mean(&float4::z), mean(&float4::w)};
}

template <class T, class Combine>
__device__ __forceinline__ T over_quad(T value, const Combine& combine) {
  for (int step = 1; step < kQuadLanes; step *= 2) {
    value = combine(value, __shfl_xor_sync(~0U, value, step));
  }
  return value;
}

// Drops the candidates of one group that are surely farther than one already seen. Each lane gives
// a row and its `mask`. `limits` holds the least upper bound of each of the quad's rows.
template <bool kAligned>
__device__ __forceinline__ uint64_t narrow_group(const NearestSearch& search, int row, int group,
                                                 uint64_t mask, float (&limits)[kQuadRows]) {
  const int quad = threadIdx.x / kQuadLanes, part = threadIdx.x % kQuadLanes;
  const int width = search.rows.width;
  const uint64_t of_any = uint64_t{__reduce_or_sync(~0U, static_cast<unsigned>(mask >> 32))} << 32 |
                          __reduce_or_sync(~0U, static_cast<unsigned>(mask));
  int rows[kQuadRows], vectors[kQuadVectors];
#pragma unroll
  for (int i = 0; i < kQuadRows; ++i) rows[i] = __shfl_sync(~0U, row, kQuads * i + quad);
#pragma unroll
  for (int j = 0; j < kQuadVectors; ++j) {
    // One that is nobody's candidate may not exist, so the first candidate stands in for it.
    int member = kQuads * j + quad;
    if ((of_any >> member & 1) == 0) member = __ffsll(static_cast<long long>(of_any)) - 1;
    vectors[j] = static_cast<int>(search.arranged.order[group * kGroupVectors + member]);
  }

  // dots[i][j][c] is of the row 8 * i + quad and the member 8 * j + 2 * part + c.
  float dots[kQuadRows][kQuadVectors][2] = {};
  float row_norms[kQuadRows] = {}, vector_norms[kQuadVectors] = {};
  for (int first = 0; first < width; first += 4 * kQuadLanes) {
    float4 x[kQuadRows], v[kQuadVectors];
#pragma unroll
    for (int i = 0; i < kQuadRows; ++i) {
      x[i] = load_four<kAligned>(search.rows[rows[i]], first + 4 * part, width);
    }
#pragma unroll
    for (int j = 0; j < kQuadVectors; ++j) {
      v[j] = load_four<kAligned>(search.vectors[vectors[j]], first + 4 * part, width);
    }
    if (const int ahead = first + 2 * kColumnsAtOnce;
        ahead < width && first % kColumnsAtOnce == 0) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(search.rows[row] + ahead));
    }
    const float4 origin = mean_of_rows(x);
    uint4 a[kQuadRows];
#pragma unroll
    for (int i = 0; i < kQuadRows; ++i) a[i] = moved_to_tf32(x[i], origin, row_norms[i]);
#pragma unroll
    for (int j = 0; j < kQuadVectors; ++j) {
      const uint4 b = moved_to_tf32(v[j], origin, vector_norms[j]);
#pragma unroll
      for (int i = 0; i < kQuadRows; i += 2)
        multiply_tf32(dots[i][j], dots[i + 1][j], a[i], a[i + 1], b);
    }
  }

  // As in flat_mark_sm90.cu, the error covers the float32 sums, the rounding of both operands with
  // the tensor cores' sums, and underflow.
  const auto terms = static_cast<float>(width + 32);
  const float of_norms = terms * 0x1.8p-24F;
  const float of_lengths = 2 * of_norms + 2.2F * (0x1p-10F + terms * 0x1p-22F);
  const auto add = [](float a, float b) { return a + b; };
  uint64_t masks[kQuadRows];
  float lengths[kQuadRows];
#pragma unroll
  for (int i = 0; i < kQuadRows; ++i) {
    masks[i] = __shfl_sync(~0U, mask, kQuads * i + quad) >> 2 * part;
    row_norms[i] = over_quad(row_norms[i], add);
    lengths[i] = of_lengths * sqrtf(row_norms[i]);
  }
#pragma unroll
  for (int j = 0; j < kQuadVectors; ++j) {
    const float own_norm = over_quad(vector_norms[j], add), own_length = sqrtf(own_norm);
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const float norm = __shfl_sync(~0U, own_norm, (2 * part + c) * kQuadLanes);
      const float length = __shfl_sync(~0U, own_length, (2 * part + c) * kQuadLanes);
#pragma unroll
      for (int i = 0; i < kQuadRows; ++i) {
        const float norms = row_norms[i] + norm, estimate = norms - 2 * dots[i][j][c];
        const float error = lengths[i] * length + of_norms * norms + terms * 0x1p-123F;
        if (masks[i] >> (kQuads * j + c) & 1) limits[i] = fminf(limits[i], estimate + error);
        dots[i][j][c] = estimate - error;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kQuadRows; ++i) {
    limits[i] = over_quad(limits[i], [](float a, float b) { return fminf(a, b); });
    uint64_t far = 0;
#pragma unroll
    for (int k = 0; k < 2 * kQuadVectors; ++k) {
      if (dots[i][k / 2][k % 2] > limits[i]) far |= uint64_t{1} << (k / 2 * kQuads + k % 2);
    }
    far = over_quad(far << 2 * part, [](uint64_t a, uint64_t b) { return a | b; });
    far = __shfl_sync(~0U, far, threadIdx.x % kQuads * kQuadLanes);
    if (threadIdx.x / kQuads == i) mask &= ~far;
  }
  return mask;
}

template <bool kAligned>
__global__ void __launch_bounds__(kMeasuringWarps* kWarpSize, 3)
    choose_in_crowds_kernel(const __grid_constant__ NearestSearch search) {
  __shared__ ChoosingMemory memory[kMeasuringWarps];
  const int end = search.crowds.starts[search.crowds.count()];
  const auto tiles = static_cast<int>(search.arranged.tiles());
  for (int first = (blockIdx.x * kMeasuringWarps + threadIdx.y) * kWarpSize; first < end;
       first += gridDim.x * kMeasuringWarps * kWarpSize) {
    const int listed = search.crowds.rows[first + threadIdx.x];
    // The padding repeats the rows, without their candidates.
    const int count = __popc(__ballot_sync(~0U, listed >= 0));
    const int row = __shfl_sync(~0U, listed, threadIdx.x % count);
    CandidateReader reader(search.candidates, row, search.rows.count, listed >= 0 ? tiles : 0);
    float limits[kQuadRows] = {kInfinity, kInfinity, kInfinity, kInfinity};
    for (int tile = 0; tile < tiles; ++tile) {
      const bool is_wanted = reader.wants(tile);
      if (!__any_sync(~0U, is_wanted)) continue;
#pragma unroll 1
      for (int group = tile * kTileGroups; group < (tile + 1) * kTileGroups; ++group) {
        const uint64_t mask = is_wanted ? *reader.mask(group) : 0;
        if (!__any_sync(~0U, mask != 0)) continue;
        const uint64_t left = narrow_group<kAligned>(search, row, group, mask, limits);
        if (left != mask) *reader.mask(group) = left;
      }
    }
    const uint64_t best = choose_in_warp<kAligned>(
        search, row, [&] { return reader.next(); }, memory[threadIdx.y]);
    if (listed >= 0) write_nearest(search, row, best);
  }
}

}  // namespace

void choose_in_crowds_cuda(const NearestSearch& search, Stream stream) {
  const auto blocks = [](int64_t items, int64_t threads) {
    return grid_extent(ceil_div(items, threads));
  };
  launch(place_crowds_kernel, {blocks(search.crowds.count(), kSortingThreads), kSortingThreads},
         stream, search.crowds);
  // Only the GPU knows how many rows wait. Usually none do, so no block should wait for its turn.
  const auto launch_resident = [&](auto kernel, dim3 block, int64_t most_items) {
    LaunchShape shape{blocks(most_items, block.x * block.y), block};
    const int resident = resident_blocks(reinterpret_cast<const void*>(kernel), shape);
    shape.grid.x = std::min<unsigned>(shape.grid.x, resident);
    launch(kernel, shape, stream, search);
  };
  launch_resident(list_crowds_kernel, kSortingThreads, search.rows.count);
  const bool aligned = has_aligned_rows(search.rows) && has_aligned_rows(search.vectors);
  launch_resident(aligned ? choose_in_crowds_kernel<true> : choose_in_crowds_kernel<false>,
                  {kWarpSize, kMeasuringWarps}, search.crowds.most_rows(search.rows.count));
}

}  // namespace hotops::pq
