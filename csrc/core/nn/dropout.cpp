#include "core/nn/dropout.h"

#include "core/common/parallel_for.h"

namespace hotops::nn {

void dropout_cpu(const float* input, float* output, int64_t count, double probability, int64_t seed,
                 int threads) {
  constexpr int kGroup = DropoutRule::kGroup;
  constexpr int64_t kGrain = int64_t{16384} * kGroup;
  const DropoutRule rule(probability);
  parallel_for(count, kGrain, threads, [&](int64_t begin, int64_t end) {
    for (int64_t start = begin; start < end; start += kGroup) {
      const PhiloxBits bits = philox(seed, start / kGroup);
      // Computing all the factors first keeps branches on random bits out of the loop below.
      float factors[kGroup];
      for (int i = 0; i < kGroup; ++i) factors[i] = rule.factor(bits, i);
      for (int i = 0; i < kGroup && start + i < end; ++i) {
        output[start + i] = input[start + i] * factors[i];
      }
    }
  });
}

}  // namespace hotops::nn
