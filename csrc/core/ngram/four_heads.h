// Computes mix % prime for four heads at once. It uses float64, because SIMD has no integer
// multiplication that is wide enough.
#pragma once

#include <bit>
#include <cstring>

#include "core/ngram/formula.h"

namespace hotops::ngram {

// A mix split into three 21-bit limbs, so that a limb times a prime is exact in float64.
struct Limbs {
  static constexpr int kBits = 21;

  Limbs() = default;
  explicit Limbs(uint64_t mixed)
      : low(piece(mixed % (1 << kBits))),
        middle(piece((mixed >> kBits) % (1 << kBits))),
        high(piece(mixed >> 2 * kBits)) {}

  static double piece(uint64_t bits) { return static_cast<int32_t>(bits); }

  double low;
  double middle;
  double high;
};

class FourHeads {
 public:
  static constexpr int kCount = 4;
  // Keeps every sum below 2^53.
  static constexpr int64_t kLargestPrime = 1 << 30;

  FourHeads(const int64_t* primes, const int64_t* offsets) {
    for (int i = 0; i < kCount; ++i) {
      primes_[i] = static_cast<double>(primes[i]);
      reciprocals_[i] = 1 / primes_[i];
      middle_weights_[i] = static_cast<double>((int64_t{1} << Limbs::kBits) % primes[i]);
      high_weights_[i] = static_cast<double>((int64_t{1} << 2 * Limbs::kBits) % primes[i]);
      offsets_[i] = offsets[i] - std::bit_cast<uint64_t>(kIntegerBias);
    }
  }

  void write_rows(const Limbs& mixed, int64_t* rows) const {
    const Doubles congruent =
        mixed.high * high_weights_ + mixed.middle * middle_weights_ + mixed.low;
    const Doubles nearest_quotient = congruent * reciprocals_ + kIntegerBias - kIntegerBias;
    const Doubles rest = congruent - nearest_quotient * primes_;
    const Doubles biased = (rest < 0 ? rest + primes_ : rest) + kIntegerBias;
    const Integers result = reinterpret_cast<Integers>(biased) + offsets_;
    std::memcpy(rows, &result, sizeof(result));
  }

 private:
  using Doubles [[gnu::vector_size(kCount * sizeof(double)), gnu::aligned(8)]] = double;
  using Integers [[gnu::vector_size(kCount * sizeof(uint64_t)), gnu::aligned(8)]] = uint64_t;

  // Adding 2^52 rounds a double to an integer, which then sits in the low mantissa bits.
  static constexpr double kIntegerBias = 0x1p52;

  Doubles primes_;
  Doubles reciprocals_;
  Doubles middle_weights_;
  Doubles high_weights_;
  Integers offsets_;
};

}  // namespace hotops::ngram
