#pragma once

#ifdef __x86_64__
// For functions that are called only when use_avx2() allows.
#define HOTOPS_AVX2 [[gnu::target("avx2,bmi,bmi2,popcnt")]]
#endif
