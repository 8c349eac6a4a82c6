// Runs the tokenizer's steps as kernels. All their logic is in steps/.
#include <cub/device/device_scan.cuh>

#include "core/common/launch.cuh"
#include "core/tokenizer/gpu/step.h"

namespace hotops::tokenizer::gpu {
namespace {

constexpr int kStepThreads = 256;
constexpr int kMergeThreads = 128;

template <class Work>
__global__ void __launch_bounds__(kStepThreads)
    step_kernel(const __grid_constant__ Work work, int64_t items) {
  const int64_t item = int64_t{blockIdx.x} * kStepThreads + threadIdx.x;
  if (item < items) work(item);
}

// The adjacent threads of a warp that share a word. Their count is a power of two.
struct WarpLanes {
  uint32_t index;
  uint32_t count;
  uint32_t mask;

  __device__ explicit WarpLanes(uint32_t lanes)
      : index(threadIdx.x % lanes),
        count(lanes),
        mask(~0U >> (kWarpSize - lanes) << (threadIdx.x % kWarpSize - index)) {}

  __device__ void sync() const {
    if (count > 1) __syncwarp(mask);
  }

  __device__ uint32_t min(uint32_t value) const {
    for (uint32_t distance = 1; distance < count; distance *= 2) {
      value = ::min(value, __shfl_xor_sync(mask, value, distance));
    }
    return value;
  }
};

// The padding puts the cells that a warp's words scan together into different banks.
HOTOPS_HOST_DEVICE uint32_t workspace_stride(const MergeWords& work) {
  return work.workspace_cells() + work.shape.lanes;
}

template <int kLanes>
__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(const __grid_constant__ MergeWords work, int64_t items) {
  extern __shared__ uint32_t workspaces[];
  const int64_t item = (int64_t{blockIdx.x} * kMergeThreads + threadIdx.x) / kLanes;
  uint32_t* workspace = workspaces + threadIdx.x / kLanes * workspace_stride(work);
  if (item < items) work(item, WarpLanes(kLanes), workspace);
}

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, Stream stream, Allocate allocate)
      : index_(index), stream_(stream), allocate_(std::move(allocate)) {}

  int index() const override { return index_; }

  std::shared_ptr<void> allocate_bytes(size_t count) override { return allocate_(count); }

  void zero_bytes(void* memory, size_t count) override {
    check_cuda(cudaMemsetAsync(memory, 0, count, stream_), "clearing the tokenizer's memory");
  }

  void copy_bytes(void* to, const void* from, size_t count) override {
    check_cuda(cudaMemcpyAsync(to, from, count, cudaMemcpyDefault, stream_),
               "copying the tokenizer's data");
  }

  void run(const Step& step, int64_t items) override {
    if (items > 0) std::visit([&](const auto& work) { start(work, items); }, step.work);
  }

  void exclusive_sum(uint32_t* values, int64_t count) override { scan(values, count); }
  void exclusive_sum(int64_t* values, int64_t count) override { scan(values, count); }

  void wait() override { check_cuda(cudaStreamSynchronize(stream_), "waiting for the tokenizer"); }

 private:
  template <class Work>
  void start(const Work& work, int64_t items) {
    const unsigned blocks = grid_extent(ceil_div<int64_t>(items, kStepThreads));
    launch(step_kernel<Work>, {blocks, kStepThreads}, stream_, work, items);
  }

  template <int kGroup = 0>
  void start(const MergeWords& work, int64_t items) {
    constexpr int kLanes = merge_shape(kGroup).lanes;
    if constexpr (kGroup + 1 < kMergeGroups) {
      if (work.shape.lanes != kLanes) return start<kGroup + 1>(work, items);
    }
    constexpr int kWords = kMergeThreads / kLanes;
    const LaunchShape shape{grid_extent(ceil_div<int64_t>(items, kWords)), kMergeThreads,
                            kWords * workspace_stride(work) * sizeof(uint32_t)};
    launch(merge_kernel<kLanes>, shape, stream_, work, items);
  }

  template <class Value>
  void scan(Value* values, int64_t count) {
    size_t bytes = 0;
    const auto call = [&](void* scratch) {
      check_cuda(cub::DeviceScan::ExclusiveSum(scratch, bytes, values, values, count, stream_),
                 "summing the tokenizer's counts");
    };
    call(nullptr);
    call(allocate<char>(bytes).get());
  }

  int index_;
  Stream stream_;
  Allocate allocate_;
};

}  // namespace

std::unique_ptr<Device> cuda_device(int index, Stream stream, Allocate allocate) {
  return std::make_unique<CudaDevice>(index, stream, std::move(allocate));
}

}  // namespace hotops::tokenizer::gpu
