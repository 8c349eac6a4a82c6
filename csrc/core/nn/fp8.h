// Makes the FP8 (e4m3) operands of a linear layer's three matmuls.
//
// Each row has a scale of its own, so the kernel that makes a row can quantise it in the same pass.
// Scales are powers of two: changing one moves a value's exponent, and doesn't round it again
// unless it underflows. A matmul that sums over rows therefore gets its operands from those bytes.
#pragma once

#include <bit>

#include "core/nn/gated.h"
#include "core/nn/norm.h"

namespace hotops::nn {

// Widths are multiples of this, and so are the rows that a matmul sums over.
inline constexpr int kFp8Alignment = 16;
inline constexpr int kFp8MaxParts = 3;
inline constexpr int kMinExponent = -126;

HOTOPS_HOST_DEVICE float power_of_two(int exponent) {
  return std::bit_cast<float>(((exponent < kMinExponent ? kMinExponent : exponent) + 127) << 23);
}

HOTOPS_HOST_DEVICE int exponent_of(float power) { return (std::bit_cast<int>(power) >> 23) - 127; }

struct RowScale {
  float scale;
  float multiplier;  // from the row's values to the FP8 ones
};

// The smallest power of two that brings `amax` down to 448 = 1.75 * 2^8. A row with an infinity or
// a NaN becomes all NaN: a saturated value would hide it.
HOTOPS_HOST_DEVICE RowScale row_scale(float amax) {
  const auto bits = std::bit_cast<uint32_t>(amax) & 0x7fffffffU;
  if (bits >= 0x7f800000U) return {power_of_two(kMinExponent), std::bit_cast<float>(0x7fc00000)};
  // The addition carries into the exponent if the significand is above 1.75.
  const float scale = power_of_two(static_cast<int>((bits + 0x1fffffU) >> 23) - 127 - 8);
  return {scale, power_of_two(-exponent_of(scale))};
}

// Contiguous.
struct Fp8Output {
  uint8_t* values = nullptr;
  float* scales = nullptr;
  void* unquantized = nullptr;  // if present, it gets the values too, in their own type
};

// Matrices side by side. In all of this file, every row starts at a multiple of 16 bytes.
struct Fp8Parts {
  int64_t rows;
  DType type;
  StridedRows<const void> matrices[kFp8MaxParts];
  int widths[kFp8MaxParts];  // 0 for an absent one
};

void fp8_quantize_cuda(const Fp8Parts& parts, Fp8Output output, Stream stream);

// A row's fingerprint is the sum of these terms over its packs of 16 bytes. A change within 8
// aligned bytes always changes it. Any other change is missed with a chance of about 2^-64.
HOTOPS_HOST_DEVICE uint64_t fingerprint_term(uint32_t pack, uint64_t low, uint64_t high) {
  // A one-to-one hash. Its shifts are by 32, which cost a GPU no instruction: with others, the
  // kernel would be bound by arithmetic instead of memory.
  const auto mix = [](uint64_t bits) {
    constexpr uint64_t kOdd = 0xD6E8FEB86659FD93;
    bits = (bits ^ (bits >> 32)) * kOdd;
    bits = (bits ^ (bits >> 32)) * kOdd;
    return bits ^ (bits >> 32);
  };
  return mix(high ^ mix(low + pack * 0x9E3779B97F4A7C15));
}

// Only the first of the matrices is present.
struct Fp8ChangedRows : Fp8Parts {
  uint64_t* fingerprints;  // of the rows that the output was made from
  bool is_new;             // whether they and the output are still uninitialised
};

// Writes only the rows whose fingerprints have changed, and those fingerprints.
void fp8_quantize_changed_cuda(const Fp8ChangedRows& args, Fp8Output output, Stream stream);

// The next four take bfloat16 alone, and round their results to it before they quantise them.

// An RMS norm with a weight. This and the next ignore `args.output`.
void fp8_rms_norm_cuda(const NormForward& args, Fp8Output output, Stream stream);

// `gate_up`, which may be absent, gets the gate and up side by side.
void fp8_gated_forward_cuda(const Gated& args, Fp8Output product, Fp8Output gate_up, Stream stream);

struct Fp8GatedBackward {
  int64_t rows;
  int64_t width;
  Activation activation;
  const void* grad_output;
  const uint8_t* gate_up;
  const float* scales;
};

// `product` may be absent.
void fp8_gated_backward_cuda(const Fp8GatedBackward& args, Fp8Output grad_gate_up,
                             Fp8Output product, Stream stream);

// From a gate and up that weren't quantised. It writes `args.output` again, unless that is absent.
void fp8_gated_backward_cuda(const Gated& args, const void* grad_output, Fp8Output grad_gate_up,
                             Stream stream);

// A matmul can't have a scale for each term of its sum. This finds the factors that bring the rows
// of its one or two operands to a common scale. Two operands share each row's factor evenly, which
// doubles the range of magnitudes that the terms can have before one underflows.
struct Fp8CommonScale {
  struct Operand {
    const float* row_scales = nullptr;  // absent for a missing second operand
    float* factors = nullptr;           // zeros from `rows` to `padded_rows`
    float* scale = nullptr;
  };

  int64_t rows;
  int64_t padded_rows;
  int64_t copies;  // of the first operand's scale
  Operand first;
  Operand second;

  [[nodiscard]] HOTOPS_HOST_DEVICE bool is_pair() const { return second.row_scales != nullptr; }

  [[nodiscard]] HOTOPS_HOST_DEVICE int exponent(int64_t row) const {
    return exponent_of(first.row_scales[row]) +
           (is_pair() ? exponent_of(second.row_scales[row]) : 0);
  }

  // Writes every `step`th result, given the largest of the rows' exponents.
  HOTOPS_HOST_DEVICE void write(int largest, int64_t start, int64_t step) const {
    const auto second_share = [&](int total) { return is_pair() ? total / 2 : 0; };
    for (int64_t row = start; row < padded_rows; row += step) {
      const int shift = row < rows ? exponent(row) - largest : 0;
      first.factors[row] = row < rows ? power_of_two(shift - second_share(shift)) : 0.F;
      if (is_pair()) second.factors[row] = row < rows ? power_of_two(second_share(shift)) : 0.F;
    }
    for (int64_t i = start; i < copies; i += step) {
      first.scale[i] = power_of_two(largest - second_share(largest));
    }
    if (is_pair() && start == 0) *second.scale = power_of_two(second_share(largest));
  }
};

void fp8_common_scale_cuda(const Fp8CommonScale& args, Stream stream);

// output[column][row] = input[row][column] * factors[row], with zeros up to `padded_rows`.
struct Fp8Transpose {
  int64_t rows;
  int64_t padded_rows;
  int64_t width;
  const uint8_t* input;
  const float* factors;
  uint8_t* output;
  int64_t output_stride;
};

void fp8_transpose_cuda(const Fp8Transpose& args, Stream stream);

}  // namespace hotops::nn
