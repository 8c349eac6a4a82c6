// The second pass, for rows with many candidates. See Crowds in flat_cuda.h.
//
// A block takes 128 rows of one crowd, and all their candidates in batches of 128. It subtracts the
// crowd's vector from both. The rounding error grows with their lengths, so the bounds become far
// tighter. They are multiplied as TF32, which needs no scale.
#include "core/common/block_reduce.cuh"
#include "core/gemm/portable/tensor_core_sums.cuh"
#include "core/pq/flat_choose.cuh"

namespace hotops::pq {
namespace {

using Dots = gemm::portable::TensorCoreSums<float, true, true>;
using Staged = gemm::portable::StagedOperand<float, true>;

constexpr int kSortingThreads = 256;
// A block has a thread for each of its rows, and for each vector of a batch.
constexpr int kBatch = Crowds::kRowsAtOnce;
// One warp measures this many pairs exactly in about the time of a batch's matmul.
constexpr int kFewPairs = 128;
static_assert(kBatch == gemm::portable::kTile && kBatch == Dots::kThreads);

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

struct CrowdMemory {
  // Index 0 is for the rows, and 1 for the batch's vectors.
  union {
    uint4 stages[2][2][gemm::portable::kOperandPacks];
    ChoosingMemory choosing[kMeasuringWarps];
  };
  const float* starts[2][kBatch];
  float norms[2][kBatch];
  uint32_t limits[kBatch];  // the bits of the least upper bound on each row's distance
  uint32_t kept[kBatch][kBatch / 32];
  int queue[2 * kBatch];  // the places of the candidates that wait for a batch
  int groups[kMeasuringWarps];
  uint64_t members[kMeasuringWarps];
};

// The dot products of the rows with the batch's vectors, once `origin` is subtracted from both.
// Their squared lengths go to `memory.norms`.
template <bool kAligned>
__device__ __forceinline__ Dots moved_dots(const float* origin, int width, CrowdMemory& memory) {
  constexpr int kLanes = gemm::portable::kStepPacks, kStep = 4 * kLanes;
  const int pack = threadIdx.x % kLanes;
  const auto line = [](int i) { return threadIdx.x / kLanes + i % kLanes * (kBatch / kLanes); };
  float4 loaded[2 * kLanes], center;
  float norms[2 * kLanes] = {};
  const auto load = [&](int first) {
    center = load_four<kAligned>(origin, first + 4 * pack, width);
#pragma unroll
    for (int i = 0; i < 2 * kLanes; ++i) {
      loaded[i] = load_four<kAligned>(memory.starts[i / kLanes][line(i)], first + 4 * pack, width);
    }
  };

  Dots dots;
  load(0);
  for (int first = 0; first < width; first += kStep) {
    auto& stage = memory.stages[first / kStep % 2];
#pragma unroll
    for (int i = 0; i < 2 * kLanes; ++i) {
      const float4 x{loaded[i].x - center.x, loaded[i].y - center.y, loaded[i].z - center.z,
                     loaded[i].w - center.w};
      for (const float value : {x.x, x.y, x.z, x.w}) norms[i] = fmaf(value, value, norms[i]);
      stage[i / kLanes][Staged::place(line(i), pack)] = same_bits<uint4>(x);
    }
    __syncthreads();
    load(first + kStep);
    if (const int ahead = first + 3 * kColumnsAtOnce;
        ahead < width && first % kColumnsAtOnce == 0) {
      prefetch(memory.starts[0][threadIdx.x] + ahead);
    }
    dots.add_step({stage[0]}, {stage[1]});
  }
#pragma unroll
  for (int i = 0; i < 2 * kLanes; ++i) {
    for (int step = 1; step < kLanes; step *= 2) norms[i] += __shfl_xor_sync(~0U, norms[i], step);
    if (pack == 0) memory.norms[i / kLanes][line(i)] = norms[i];
  }
  __syncthreads();
  return dots;
}

// Lowers each row's limit, and then sets the bits of the vectors that may lie within it.
__device__ __forceinline__ void keep_near(const Dots& dots, int width, CrowdMemory& memory) {
  // As in flat_mark_sm90.cu, the error covers the float32 sums and subtractions, the rounding of
  // both operands with the tensor cores' sums, and underflow.
  const auto terms = static_cast<float>(width + 32);
  const float of_norms = terms * 0x1.8p-24F, of_underflow = terms * 0x1p-123F;
  const float of_lengths = 2 * of_norms + 2.2F * (0x1p-10F + terms * 0x1p-22F);
  float norms[Dots::kColumns], lengths[Dots::kColumns];
#pragma unroll
  for (int j = 0; j < Dots::kColumns; ++j) {
    norms[j] = memory.norms[1][Dots::column(j)];
    lengths[j] = sqrtf(norms[j]);
  }
  // Upper bounds for a `sign` of 1, and lower ones for -1.
  const auto bounds = [&](int i, float sign) {
    const float norm = memory.norms[0][Dots::row(i)], length = sign * of_lengths * sqrtf(norm);
    const float widened = 1 + sign * of_norms, own = norm * widened + sign * of_underflow;
    return generate<Dots::kColumns>([&](int j) {
      return fmaf(length, lengths[j], fmaf(-2, dots.at(i, j), fmaf(norms[j], widened, own)));
    });
  };
#pragma unroll
  for (int i = 0; i < Dots::kRows; ++i) {
    const Floats<Dots::kColumns> upper = bounds(i, 1);
    float least = kInfinity;
#pragma unroll
    for (int j = 0; j < Dots::kColumns; ++j) least = fminf(least, upper[j]);
    atomicMin(&memory.limits[Dots::row(i)], bits_of(least));
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Dots::kRows; ++i) {
    const Floats<Dots::kColumns> lower = bounds(i, -1);
    const float limit = from_bits(memory.limits[Dots::row(i)]);
    // Each half of the thread's columns lies in one word.
    constexpr int kHalf = Dots::kColumns / 2;
#pragma unroll
    for (int first = 0; first < Dots::kColumns; first += kHalf) {
      uint32_t bits = 0;
#pragma unroll
      for (int j = first; j < first + kHalf; ++j) {
        if (lower[j] <= limit) bits |= 1U << Dots::column(j) % 32;
      }
      if (bits != 0) atomicOr(&memory.kept[Dots::row(i)][Dots::column(first) / 32], bits);
    }
  }
  __syncthreads();
}

// Searches the `count` vectors from `head` on in the queue. Returns the lesser of `best` and the
// nearness_key() of the row's nearest among them. A `row` of -1 is padding.
template <bool kAligned>
__device__ __forceinline__ uint64_t search_batch(const NearestSearch& search, const float* origin,
                                                 int row, uint64_t best, int head, int count,
                                                 CrowdMemory& memory) {
  const auto place = [&](int member) { return memory.queue[(head + member) % (2 * kBatch)]; };
  const int own = threadIdx.x;
  const bool measures_all = __syncthreads_count(row >= 0) * count <= kFewPairs;
  // A short batch repeats its last vector.
  memory.starts[1][own] = search.vectors[search.arranged.order[place(min(own, count - 1))]];
  memory.limits[own] = best >> 32;
  for (uint32_t& word : memory.kept[own]) word = measures_all ? ~0U : 0;
  if (!measures_all) {
    __syncthreads();
    keep_near(moved_dots<kAligned>(origin, search.rows.width, memory), search.rows.width, memory);
  }

  int word = 0;
  const auto next = [&] {
    while (word < kBatch / 32 && memory.kept[own][word] == 0) ++word;
    if (row < 0 || word == kBatch / 32) return -1;
    uint32_t& bits = memory.kept[own][word];
    const int member = 32 * word + __ffs(static_cast<int>(bits)) - 1;
    bits &= bits - 1;
    return member < count ? place(member) : -1;
  };
  const uint64_t found =
      choose_in_warp<kAligned>(search, max(row, 0), next, memory.choosing[own / kWarpSize]);
  return std::min(best, found);
}

template <bool kAligned>
__global__ void __launch_bounds__(kBatch, 2)
    choose_in_crowds_kernel(const __grid_constant__ NearestSearch search) {
  __shared__ CrowdMemory memory;
  const Crowds& crowds = search.crowds;
  const int end = crowds.starts[crowds.count()];
  const auto tiles = static_cast<int>(search.arranged.tiles());
  for (int first = blockIdx.x * kBatch; first < end; first += gridDim.x * kBatch) {
    const int row = crowds.rows[first + threadIdx.x], leader = crowds.rows[first];
    const float* origin =
        search.vectors[search.arranged.order[crowds.place_of(~search.labels[leader])]];
    const float* start = search.rows[row >= 0 ? row : leader];
    memory.starts[0][threadIdx.x] = start;
    for (int i = 0; i < min(search.rows.width, 3 * kColumnsAtOnce); i += kColumnsAtOnce) {
      prefetch(start + i);
    }
    CandidateReader reader(search.candidates, max(row, 0), search.rows.count, row >= 0 ? tiles : 0);
    CandidateReader::Group own = reader.next_group();
    uint64_t best = nearness_key(kInfinity, 0);
    for (int head = 0, waiting = 0;;) {
      const int group =
          reduce_in_block(own.index, memory.groups, [](int a, int b) { return min(a, b); });
      const uint64_t members = reduce_in_block(own.index == group ? own.members : 0, memory.members,
                                               [](uint64_t a, uint64_t b) { return a | b; });
      if (own.index == group) own = reader.next_group();
      if (const int member = threadIdx.x; member < kGroupVectors && (members >> member & 1) != 0) {
        const int before = __popcll(members & ((uint64_t{1} << member) - 1));
        memory.queue[(head + waiting + before) % (2 * kBatch)] = group * kGroupVectors + member;
      }
      waiting += __popcll(members);
      if (members != 0 && waiting < kBatch) continue;
      if (waiting == 0) break;
      const int count = min(waiting, kBatch);
      best = search_batch<kAligned>(search, origin, row, best, head, count, memory);
      head ^= kBatch;
      waiting -= count;
    }
    if (row >= 0) write_nearest(search, row, best);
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
  const auto launch_resident = [&](auto kernel, unsigned threads, int64_t most_items) {
    LaunchShape shape{blocks(most_items, threads), threads};
    const int resident = resident_blocks(reinterpret_cast<const void*>(kernel), shape);
    shape.grid.x = std::min<unsigned>(shape.grid.x, resident);
    launch(kernel, shape, stream, search);
  };
  launch_resident(list_crowds_kernel, kSortingThreads, search.rows.count);
  const bool aligned = has_aligned_rows(search.rows) && has_aligned_rows(search.vectors);
  launch_resident(aligned ? choose_in_crowds_kernel<true> : choose_in_crowds_kernel<false>, kBatch,
                  search.crowds.most_rows(search.rows.count));
}

}  // namespace hotops::pq
