// A small kernel counts each parameter's step and works out its coefficients. The update then reads
// four values for each weight, and writes three.
#include "core/optim/adamw.h"

#include "core/optim/multi_tensor.cuh"

namespace hotops::optim {
namespace {

constexpr int kUpdateThreads = 128;
constexpr int kUpdatePacks = 2;  // for each thread, one after the other

using AdamWTable = TensorTable<AdamWTensor>;

template <class Step>
__global__ void adamw_steps_kernel(const __grid_constant__ AdamWTable table, AdamWOptions options,
                                   Step* steps) {
  steps[threadIdx.x] = Step(options, table.tensors[threadIdx.x]);
}

template <class T, int N>
__device__ __forceinline__ Pack<RealOf<T>, N> as_reals(const Pack<T, N>& pack) {
  if constexpr (sizeof(T) == 2) {
    return widen(pack);
  } else {
    return pack;
  }
}

template <class T, int N>
__device__ __forceinline__ Pack<T, N> as_stored(const Pack<RealOf<T>, N>& reals) {
  if constexpr (sizeof(T) == 2) {
    return narrow<T>(reals);
  } else {
    return reals;
  }
}

// Updates `count` values from `element` on. With kWhole they fill a pack, and the state is aligned.
template <bool kWhole, class T, class Step>
__device__ __forceinline__ void update_pack(const AdamWTensor& tensor, const Step& step,
                                            int64_t element, int count) {
  constexpr int N = Step::kGroup;
  using Moment = typename Step::Moment;
  const auto read = [&]<class U>(const U* array, bool is_whole = kWhole) {
    return is_whole ? read_pack<N>(array + element) : read_singly<N>(array + element, count);
  };
  const auto write = [&]<class U>(U* array, const auto& reals) {
    if constexpr (kWhole) {
      write_pack(array + element, as_stored<U>(reals));
    } else {
      write_singly(array + element, as_stored<U>(reals), count);
    }
  };
  auto* values = static_cast<T*>(tensor.values);
  const auto* gradients = static_cast<const T*>(tensor.gradients);
  auto* firsts = static_cast<Moment*>(tensor.first_moments);
  auto* seconds = static_cast<Moment*>(tensor.second_moments);
  auto* maxima = static_cast<Moment*>(tensor.max_second_moments);
  const bool amsgrad = maxima != nullptr;

  const auto old_value = read(values);
  const auto old_first = read(firsts);
  const auto old_second = read(seconds);
  auto old_max = old_second;
  if (amsgrad) old_max = read(maxima);
  // DDP's and FSDP's gradients are slices of flat buffers, so often they alone are unaligned.
  const auto gradient = as_reals(read(gradients, kWhole && are_aligned(gradients)));

  auto value = as_reals(old_value);
  auto first = as_reals(old_first);
  auto second = as_reals(old_second);
  auto max_second = as_reals(old_max);
  const PhiloxBits bits = step.random_bits(element);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    step.update(value[i], gradient[i], first[i], second[i], max_second[i], amsgrad, bits, i);
  }
  write(values, value);
  write(firsts, first);
  write(seconds, second);
  if (amsgrad) write(maxima, max_second);
}

template <class T, class Step>
__global__ void __launch_bounds__(kUpdateThreads, 8)
    adamw_kernel(const __grid_constant__ AdamWTable table, const Step* __restrict__ steps) {
  constexpr int N = Step::kGroup;
  constexpr int kStride = kUpdateThreads * N;
  const int index = table.find();
  const AdamWTensor& tensor = table.tensors[index];
  const Step step = steps[index];
  if (step.is_skipped()) return;
  const bool aligned = are_aligned(tensor.values, tensor.first_moments, tensor.second_moments,
                                   tensor.max_second_moments);
  const int64_t chunk = blockIdx.x - table.first_blocks[index];
  int64_t element = chunk * (kUpdatePacks * kStride) + threadIdx.x * N;
#pragma unroll 1
  for (int pack = 0; pack < kUpdatePacks && element < tensor.count; ++pack, element += kStride) {
    const int count = min(tensor.count - element, int64_t{N});
    if (aligned && count == N) {
      update_pack<true, T>(tensor, step, element, N);
    } else {
      update_pack<false, T>(tensor, step, element, count);
    }
  }
}

}  // namespace

void adamw_cuda(std::span<const AdamWTensor> tensors, Precision precision,
                const AdamWOptions& options, const AllocateFloats& allocate, Stream stream) {
  dispatch_precision<__half, __nv_bfloat16>(precision, [&]<Precision kPrecision, class T>() {
    using Step = AdamWStep<kPrecision, T>;
    auto* steps =
        reinterpret_cast<Step*>(allocate(AdamWTable::kCapacity * sizeof(Step) / sizeof(float)));
    constexpr int kChunk = kUpdateThreads * kUpdatePacks * Step::kGroup;
    for_each_table(tensors, kChunk, [&](const AdamWTable& table) {
      launch(adamw_steps_kernel<Step>, {1, dim3(table.size)}, stream, table, options, steps);
      if (table.blocks == 0) return;
      launch(adamw_kernel<T, Step>, {table.blocks, kUpdateThreads}, stream, table, steps);
    });
  });
}

}  // namespace hotops::optim
