// Helpers for code that is shared by the CPU and the GPU, and switches between hardware paths.
#pragma once

#include <string>
#include <vector>

#ifdef __CUDACC__
#define HOTOPS_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOTOPS_HOST_DEVICE inline
#endif

struct CUstream_st;

namespace hotops {

// cudaStream_t, for headers that are also read without the CUDA Toolkit.
using Stream = CUstream_st*;

template <class Integer>
HOTOPS_HOST_DEVICE constexpr Integer ceil_div(Integer value, Integer divisor) {
  return (value + divisor - 1) / divisor;
}

// Makes every op take its portable path (no SIMD, no clusters), so that tests reach both.
void set_portable_only(bool portable);
bool portable_only();

// Caps the blocks in a cluster, so that tests can stand in for a small GPU or a partition of one.
void set_cluster_limit(int blocks);
int cluster_limit();

// Whether the AVX2 paths (which may also use BMI2) are to be taken.
bool use_avx2();

// Compute capabilities, as 10 * major + minor.
struct Architecture {
  int hardware;
  int code;  // that our kernels were built for, which may be an older one
};

// Of the current GPU.
Architecture architecture_cuda(Stream stream);

// The names of the instruction sets in use.
std::vector<std::string> cpu_features();

}  // namespace hotops
