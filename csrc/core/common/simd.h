// Instruction sets that are chosen at run time.
#pragma once

#include "core/common/portability.h"

#ifdef __x86_64__
// For functions that are called only when use_avx2() allows.
#define HOTOPS_AVX2 [[gnu::target("avx2,bmi,bmi2,popcnt")]]
// And only when use_avx512_vnni() allows.
#define HOTOPS_AVX512_VNNI [[gnu::target("avx512f,avx512vnni")]]
#else
#define HOTOPS_AVX2
#endif

namespace hotops {

// Whether AVX-512 with its integer dot products is to be used.
bool use_avx512_vnni();

template <class Body>
HOTOPS_AVX2 [[gnu::flatten]] void call_with_avx2(const Body& body) {
  body();
}

// Compiles portable code twice, and runs the copy with the widest vectors that this CPU has.
template <class Body>
void vectorized(const Body& body) {
  use_avx2() ? call_with_avx2(body) : body();
}

}  // namespace hotops
