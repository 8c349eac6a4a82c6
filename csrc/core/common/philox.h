// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): random bits as a function of key and
// counter.
#pragma once

#include <cstdint>

#include "core/common/portability.h"

namespace hotops {

struct PhiloxBits {
  uint32_t words[4];
};

HOTOPS_HOST_DEVICE PhiloxBits philox(uint64_t key, uint64_t counter, uint64_t counter_high = 0) {
  constexpr int kRounds = 10;
  constexpr uint64_t kMultipliers[] = {0xD2511F53, 0xCD9E8D57};
  constexpr uint32_t kKeySteps[] = {0x9E3779B9, 0xBB67AE85};
  const auto low = [](uint64_t value) { return static_cast<uint32_t>(value); };
  const auto high = [](uint64_t value) { return static_cast<uint32_t>(value >> 32); };

  PhiloxBits state{{low(counter), high(counter), low(counter_high), high(counter_high)}};
  for (uint32_t round = 0; round < kRounds; ++round) {
    const uint64_t first = kMultipliers[0] * state.words[0];
    const uint64_t second = kMultipliers[1] * state.words[2];
    state = {{high(second) ^ state.words[1] ^ (low(key) + round * kKeySteps[0]), low(second),
              high(first) ^ state.words[3] ^ (high(key) + round * kKeySteps[1]), low(first)}};
  }
  return state;
}

}  // namespace hotops
