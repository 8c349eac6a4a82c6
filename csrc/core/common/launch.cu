#include "core/common/launch.cuh"

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "core/common/rebuild.h"

namespace hotops {
namespace {

// Left for the kernels' own __shared__ variables.
constexpr int kStaticSharedBytes = 4096;
constexpr size_t kSharedBytesWithoutOptIn = 48 * 1024 - kStaticSharedBytes;

__global__ void probe_kernel() {}

int current_device() {
  int device = 0;
  check_cuda(cudaGetDevice(&device), "finding the current device");
  return device;
}

void allow_large_clusters(const void* kernel) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
             "allowing large clusters");
}

// A small GPU, or a partition of one, may take fewer blocks than even the portable size.
int largest_cluster(int shared_bytes) {
  const auto* kernel = reinterpret_cast<const void*>(probe_kernel);
  const cudaLaunchConfig_t config{2 * kPortableCluster, kWarpSize,
                                  static_cast<size_t>(shared_bytes)};
  int size = 0;
  allow_large_clusters(kernel);
  check_cuda(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
      "reserving shared memory");
  check_cuda(cudaOccupancyMaxPotentialClusterSize(&size, kernel, &config), "sizing a cluster");
  return std::clamp(size, 1, 2 * kPortableCluster);
}

DeviceFacts read_facts(int device) {
  const auto attribute = [device](cudaDeviceAttr which) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, which, device), "reading the device's attributes");
    return value;
  };
  // A new GPU may be running an older architecture's PTX, which has no cluster code in it.
  cudaFuncAttributes probe{};
  check_cuda(cudaFuncGetAttributes(&probe, probe_kernel), "loading its kernels");
  const bool has_clusters = probe.ptxVersion >= 90 && attribute(cudaDevAttrClusterLaunch) != 0;
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticSharedBytes;
  const int capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                         attribute(cudaDevAttrComputeCapabilityMinor);
  return {attribute(cudaDevAttrMultiProcessorCount),
          shared_bytes,
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          has_clusters ? largest_cluster(shared_bytes) : 1,
          {capability, probe.ptxVersion}};
}

class LaunchConfig {
 public:
  LaunchConfig(const void* kernel, const LaunchShape& shape, Stream stream)
      : config_{shape.grid, shape.block, shape.shared_bytes, stream, &cluster_, 0} {
    if (shape.shared_bytes > kSharedBytesWithoutOptIn) {
      // At least the usual limit: another thread may be about to launch with a larger size. A
      // kernel that goes beyond it has no static shared memory, and only one size.
      const int bytes = std::max<int>(device_facts().shared_bytes_per_block, shape.shared_bytes);
      check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
                 "reserving shared memory");
    }
    if (shape.cluster > kPortableCluster) allow_large_clusters(kernel);
    if (shape.cluster > 1) {
      cluster_.id = cudaLaunchAttributeClusterDimension;
      cluster_.val.clusterDim = {shape.cluster, 1, 1};
      config_.numAttrs = 1;
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttribute cluster_{};
  cudaLaunchConfig_t config_;
};

}  // namespace

void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  std::string message =
      std::string("hotops met a CUDA error while ") + action + ": " + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". It was not built for this GPU. Rebuild it here: TORCH_CUDA_ARCH_LIST= " +
               rebuild_command();
  }
  throw std::runtime_error(message);
}

DeviceFacts device_facts() {
  thread_local std::vector<std::optional<DeviceFacts>> known;
  const int device = current_device();
  if (known.size() <= static_cast<size_t>(device)) known.resize(device + 1);
  if (!known[device]) known[device] = read_facts(device);
  DeviceFacts facts = *known[device];
  facts.cluster = portable_only() ? 1 : std::min(facts.cluster, cluster_limit());
  return facts;
}

Architecture architecture_cuda(Stream /*stream*/) { return device_facts().architecture; }

unsigned grid_extent(int64_t blocks) {
  if (blocks > std::numeric_limits<int>::max()) {
    throw std::length_error("the input needs " + std::to_string(blocks) +
                            " thread blocks, more than one launch can hold");
  }
  return static_cast<unsigned>(blocks);
}

void launch_erased(const void* kernel, const LaunchShape& shape, Stream stream, void** arguments) {
  const LaunchConfig config(kernel, shape, stream);
  check_cuda(cudaLaunchKernelExC(config.get(), kernel, arguments), "launching a kernel");
}

int resident_blocks(const void* kernel, const LaunchShape& shape) {
  // Asking the driver takes as long as a small launch.
  thread_local std::map<std::tuple<int, const void*, unsigned, unsigned, size_t>, int> known;
  const unsigned threads = shape.block.x * shape.block.y;
  int& blocks = known[{current_device(), kernel, threads, shape.cluster, shape.shared_bytes}];
  if (blocks != 0) return blocks;

  const LaunchConfig config(kernel, shape, nullptr);
  int count = 0;
  if (shape.cluster > 1) {
    check_cuda(cudaOccupancyMaxActiveClusters(&count, kernel, config.get()), "sizing a grid");
    return blocks = count * shape.cluster;
  }
  check_cuda(
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, threads, shape.shared_bytes),
      "sizing a grid");
  return blocks = count * device_facts().multiprocessors;
}

}  // namespace hotops
