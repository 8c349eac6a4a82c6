// AdamW with torch.optim.AdamW's formula, with unscaling and clipping folded in.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <type_traits>

#include "core/common/buffer.h"
#include "core/common/philox.h"
#include "core/optim/precision.h"
#include "core/optim/rounding.h"

namespace hotops::optim {

// float16 has too small a range for a squared gradient.
template <Precision kPrecision, class T>
using MomentOf = std::conditional_t<kPrecision == Precision::kFloat16, float, T>;

// One parameter. Its arrays have the same order, and any alignment.
struct AdamWTensor {
  void* values;
  const void* gradients;
  void* first_moments;
  void* second_moments;
  void* max_second_moments;  // absent without AMSGrad
  float* step;
  int64_t count;
  uint64_t seed;
};

// The pointers are on the parameters' device.
struct AdamWOptions {
  double learning_rate;
  double beta1;
  double beta2;
  double epsilon;
  double weight_decay;
  double max_norm;
  bool maximize;
  const double* norm;  // of all the unscaled gradients
  // Each may be absent.
  const float* rate_scale;
  const float* gradient_scale;
  const float* found_infinity;
};

// One step of one parameter, for both devices.
template <Precision kPrecision, class T>
class AdamWStep {
 public:
  using Real = RealOf<T>;
  using Moment = MomentOf<kPrecision, T>;
  // One Philox call gives the noise for this many neighbouring values: a vector load of moments.
  static constexpr int kGroup = kBufferAlignment / sizeof(Moment);

  // Also counts the step, unless it is skipped.
  HOTOPS_HOST_DEVICE AdamWStep(const AdamWOptions& options, const AdamWTensor& tensor)
      : seed_(tensor.seed) {
    const auto read = [](const float* value, double absent) {
      return value == nullptr ? absent : double{*value};
    };
    const double norm = *options.norm;
    if (!std::isfinite(norm) || read(options.found_infinity, 0) != 0) return;
    const double step = *tensor.step += 1.F;
    const double rate = options.learning_rate * read(options.rate_scale, 1);
    const double clip = fmin(1., options.max_norm / (norm + 1e-6));
    step_ = static_cast<uint32_t>(step);
    gradient_factor_ = Real((options.maximize ? -clip : clip) / read(options.gradient_scale, 1));
    beta1_ = Real(options.beta1);
    beta2_ = Real(options.beta2);
    first_weight_ = Real(1 - options.beta1);
    second_weight_ = Real(1 - options.beta2);
    epsilon_ = Real(options.epsilon);
    decay_ = Real(1 - rate * options.weight_decay);
    size_ = Real(rate / (1 - pow(options.beta1, step)));
    root_correction_ = Real(1 / sqrt(1 - pow(options.beta2, step)));
  }

  HOTOPS_HOST_DEVICE bool is_skipped() const { return step_ == 0; }

  // For the group that starts at this element.
  HOTOPS_HOST_DEVICE PhiloxBits random_bits(int64_t element) const {
    if constexpr (sizeof(T) > 2) return {};
    return philox(seed_, static_cast<uint64_t>(element) / kGroup, step_);
  }

  // Updates the value at `place` in its group. The results are exact in their stored types.
  HOTOPS_HOST_DEVICE void update(Real& value, Real gradient, Real& first, Real& second,
                                 Real& max_second, bool amsgrad, const PhiloxBits& bits,
                                 int place) const {
    gradient *= gradient_factor_;
    first = multiply_add(beta1_, first, first_weight_ * gradient);
    second = multiply_add(beta2_, second, second_weight_ * gradient * gradient);
    max_second = amsgrad && max_second > second ? max_second : second;
    value = multiply_add(value, decay_, -size_ * normalized(first, max_second));
    if constexpr (sizeof(T) == 2) {
      // The roundings share their noise. Each is unbiased by itself, which is all that matters.
      const uint32_t noise = bits.words[place / 2] >> (place % 2 * 16);
      constexpr DType kType = sizeof(Moment) == 2 ? DType::kBFloat16 : DType::kFloat16;
      value = round_stochastically(value, kType, noise);
      if constexpr (sizeof(Moment) == 2) {
        first = round_stochastically(first, kType, noise);
        second = round_stochastically(second, kType, noise);
        if (amsgrad) max_second = round_stochastically(max_second, kType, noise);
      }
    }
  }

 private:
  // Left to itself, nvcc may fuse a different product in the aligned and the unaligned path.
  HOTOPS_HOST_DEVICE static Real multiply_add(Real a, Real b, Real c) {
#ifdef __CUDA_ARCH__
    return fma(a, b, c);
#else
    return a * b + c;
#endif
  }

  HOTOPS_HOST_DEVICE Real normalized(Real first, Real second) const {
#ifdef __CUDA_ARCH__
    // Correctly rounded roots and quotients would keep 16-bit types from the memory's speed.
    if constexpr (sizeof(T) == 2) {
      float root;
      asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(second));
      return __fdividef(first, multiply_add(root, root_correction_, epsilon_));
    }
#endif
    return first / multiply_add(std::sqrt(second), root_correction_, epsilon_);
  }

  uint64_t seed_;
  uint32_t step_ = 0;
  Real gradient_factor_{};
  Real beta1_{};
  Real beta2_{};
  Real first_weight_{};
  Real second_weight_{};
  Real epsilon_{};
  Real decay_{};
  Real size_{};
  Real root_correction_{};
};

// Updates values [begin, end) on the CPU. `begin` is the start of a group.
template <Precision kPrecision, class T>
void adamw_cpu(const AdamWTensor& tensor, const AdamWStep<kPrecision, T> step, int64_t begin,
               int64_t end) {
  using Step = AdamWStep<kPrecision, T>;
  using Real = typename Step::Real;
  auto* values = static_cast<T*>(tensor.values);
  const auto* gradients = static_cast<const T*>(tensor.gradients);
  auto* firsts = static_cast<typename Step::Moment*>(tensor.first_moments);
  auto* seconds = static_cast<typename Step::Moment*>(tensor.second_moments);
  auto* maxima = static_cast<typename Step::Moment*>(tensor.max_second_moments);
  for (int64_t group = begin; group < end; group += Step::kGroup) {
    const PhiloxBits bits = step.random_bits(group);
    for (int64_t i = group; i < std::min(group + Step::kGroup, end); ++i) {
      Real value = values[i];
      Real first = firsts[i];
      Real second = seconds[i];
      Real max_second = maxima == nullptr ? Real{} : Real{maxima[i]};
      step.update(value, gradients[i], first, second, max_second, maxima != nullptr, bits,
                  static_cast<int>(i - group));
      values[i] = value;
      firsts[i] = first;
      seconds[i] = second;
      if (maxima != nullptr) maxima[i] = max_second;
    }
  }
}

void adamw_cuda(std::span<const AdamWTensor> tensors, Precision precision,
                const AdamWOptions& options, const AllocateFloats& allocate, Stream stream);

}  // namespace hotops::optim
