// Row reduction over a thread group: blockDim.x threads (a power of two up to a warp, or whole
// warps) in each block of a cluster. The order of the additions is fixed, so every thread gets the
// same bits in every run.
#pragma once

#include "core/common/async_copy.cuh"
#include "core/common/launch.cuh"
#include "core/common/math.cuh"

namespace hotops {

inline constexpr int kMaxGroupBlock = 512;
inline constexpr int kMaxGroupThreads = kMaxGroupBlock * kPortableCluster;

struct Sum {
  static constexpr float kIdentity = 0.f;
  __device__ static float combine(float a, float b) { return a + b; }
};

struct Max {
  static constexpr float kIdentity = kNegativeInfinity;
  __device__ static float combine(float a, float b) { return fmaxf(a, b); }
};

// All threads of the block, and of the cluster, must make the same calls.
class RowReducer {
 public:
  // A cluster of more than one block holds a single group.
  __device__ explicit RowReducer(int cluster) : cluster_(cluster) {
#if __CUDA_ARCH__ >= 900
    if (cluster == 1) return;
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier(0)) : "memory");
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier(1)) : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
  }

  template <class Op, int K>
  __device__ Floats<K> reduce(Floats<K> values) {
    static_assert(K <= kMaxValues);
    values = across_lanes<Op>(values, blockDim.x);
    if (blockDim.x <= kWarpSize && cluster_ == 1) return values;

    // Rounds alternate between two sets of slots, so one barrier a round is enough.
    const int warps = blockDim.x / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    Slot* slots = storage().slots[round_ % 2] + threadIdx.y * warps;
    if (cluster_ == 1) {
      if (lane == 0) memcpy(slots + threadIdx.x / kWarpSize, &values, sizeof(values));
      __syncthreads();
    } else {
      exchange(slots, values);
    }
    ++round_;

    values = filled<K>(Op::kIdentity);
#pragma unroll 1
    for (int slot = lane; slot < warps * cluster_; slot += kWarpSize) {
      values = generate<K>([&](int i) { return Op::combine(values[i], slots[slot][i]); });
    }
    return across_lanes<Op>(values, kWarpSize);
  }

  template <class Op>
  __device__ float reduce(float value) {
    return reduce<Op>(Floats<1>{value})[0];
  }

  // Within each run of `lanes` threads of a warp, a power of two.
  template <class Op, int K>
  __device__ static Floats<K> across_lanes(Floats<K> values, int lanes) {
    const auto combine_at = [&](int distance) {
      values = generate<K>(
          [&](int i) { return Op::combine(values[i], __shfl_xor_sync(~0u, values[i], distance)); });
    };
    if (lanes >= kWarpSize) {
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) combine_at(distance);
    } else {
#pragma unroll 1
      for (int distance = 1; distance < lanes; distance *= 2) combine_at(distance);
    }
    return values;
  }

 private:
  static constexpr int kMaxValues = 2;
  using Slot = Floats<kMaxValues>;

  struct Storage {
    Slot slots[2][kMaxGroupThreads / kWarpSize];
    uint64_t barriers[2];
  };

  __device__ static Storage& storage() {
    __shared__ Storage shared;
    return shared;
  }

  __device__ static uint32_t barrier(int which) {
    return shared_address(storage().barriers + which);
  }

  // Each warp sends its values to every block, which counts the bytes as they arrive. A cluster
  // barrier would also wait for all the global stores before it.
  template <int K>
  __device__ void exchange([[maybe_unused]] Slot* slots, [[maybe_unused]] const Floats<K>& values) {
#if __CUDA_ARCH__ >= 900
    const int warps = blockDim.x / kWarpSize;
    const uint32_t arrivals = barrier(round_ % 2);
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(arrivals),
                   "r"(cluster_ * warps * static_cast<int>(sizeof(Slot)))
                   : "memory");
    }
    if (const int receiver = threadIdx.x % kWarpSize; receiver < cluster_) {
      const Slot* mine = slots + __clusterRelativeBlockRank() * warps + threadIdx.x / kWarpSize;
      asm volatile(
          "{ .reg .b32 slot, arrivals;\n"
          "mapa.shared::cluster.u32 slot, %0, %2;\n"
          "mapa.shared::cluster.u32 arrivals, %1, %2;\n"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32"
          " [slot], {%3, %4}, [arrivals]; }" ::"r"(shared_address(mine)),
          "r"(arrivals), "r"(receiver), "f"(values[0]), "f"(values[K - 1])
          : "memory");
    }
    for (int complete = 0; complete == 0;) {
      asm volatile(
          "{ .reg .pred done;\n"
          "mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;\n"
          "selp.b32 %0, 1, 0, done; }"
          : "=r"(complete)
          : "r"(arrivals), "r"(round_ / 2 % 2)
          : "memory");
    }
#endif
  }

  int cluster_;
  unsigned round_ = 0;
};

}  // namespace hotops
