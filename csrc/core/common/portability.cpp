#include "core/common/portability.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "core/common/simd.h"

namespace hotops {
namespace {
std::atomic<bool> portable_forced{false};
std::atomic<int> most_cluster_blocks{std::numeric_limits<int>::max()};
}  // namespace

void set_portable_only(bool portable) { portable_forced.store(portable); }

bool portable_only() { return portable_forced.load(std::memory_order_relaxed); }

void set_cluster_limit(int blocks) { most_cluster_blocks.store(std::max(blocks, 1)); }

int cluster_limit() { return most_cluster_blocks.load(std::memory_order_relaxed); }

bool use_avx2() {
#ifdef __x86_64__
  return !portable_only() && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
#else
  return false;
#endif
}

bool use_avx512_vnni() {
#ifdef __x86_64__
  return use_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

std::vector<std::string> cpu_features() {
  if (use_avx512_vnni()) return {"avx2", "bmi2", "avx512vnni"};
  if (use_avx2()) return {"avx2", "bmi2"};
  return {};
}

}  // namespace hotops
