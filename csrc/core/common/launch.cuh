// Kernel launches with their errors checked, and the device properties that launch planning needs.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/common/portability.h"

namespace hotops {

inline constexpr int kWarpSize = 32;
// A kernel must opt in to clusters of more blocks than this.
inline constexpr int kPortableCluster = 8;

// Throws std::runtime_error, naming `action`, unless `status` is success.
void check_cuda(cudaError_t status, const char* action);

struct DeviceFacts {
  int multiprocessors;
  int shared_bytes_per_block;  // dynamic shared memory that a kernel may ask for
  int shared_bytes_per_multiprocessor;
  int cluster;  // the most blocks in a cluster; 1 on a GPU without clusters
  Architecture architecture;
};

// Of the current device.
DeviceFacts device_facts();

// A grid's x extent; throws if there are more blocks than it can hold.
unsigned grid_extent(int64_t blocks);

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  unsigned cluster = 1;  // blocks a cluster, along x
};

void launch_erased(const void* kernel, const LaunchShape& shape, Stream stream, void** arguments);

// How many blocks of this shape the device runs at once.
int resident_blocks(const void* kernel, const LaunchShape& shape);

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, Stream stream,
            std::type_identity_t<Parameters>... arguments) {
  void* pointers[] = {&arguments...};
  launch_erased(reinterpret_cast<const void*>(kernel), shape, stream, pointers);
}

}  // namespace hotops
