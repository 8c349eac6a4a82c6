// Adam on the rows of a merged gradient, with torch.optim.SparseAdam's formula.
#pragma once

#include <cmath>

#include "core/common/buffer.h"
#include "core/common/philox.h"
#include "core/optim/rounding.h"

namespace hotops::optim {

// The pointers are on the table's device.
struct RowAdam {
  int64_t count;
  int width;
  const int64_t* rows;  // distinct, or kMergedAway
  const float* gradients;
  int64_t table_rows;
  Buffer table;
  float* first_moments;
  float* second_moments;
  bool rowwise;  // whether a row has one second moment
  float learning_rate;
  float first_decay;  // 1 - beta1
  float second_decay;
  float epsilon;
  uint64_t seed;
  const float* step;
  // Each may be absent.
  const float* rate_scale;
  const float* gradient_scale;
  const float* found_infinity;

  HOTOPS_HOST_DEVICE bool is_skipped() const {
    return found_infinity != nullptr && *found_infinity != 0.F;
  }
};

// One step's arithmetic, for both devices.
class AdamStep {
 public:
  // One Philox call gives the noise for this many neighbouring values.
  static constexpr int kGroup = 4;

  HOTOPS_HOST_DEVICE explicit AdamStep(const RowAdam& adam)
      : adam_(adam), unscale_(adam.gradient_scale == nullptr ? 1.F : 1.F / *adam.gradient_scale) {
    const auto correction = [&](float decay) { return -expm1f(*adam.step * log1pf(-decay)); };
    size_ = adam.learning_rate * (adam.rate_scale == nullptr ? 1.F : *adam.rate_scale) *
            sqrtf(correction(adam.second_decay)) / correction(adam.first_decay);
  }

  HOTOPS_HOST_DEVICE float unscaled(float gradient) const { return gradient * unscale_; }

  HOTOPS_HOST_DEVICE float first_moment(float old, float gradient) const {
    return old + (gradient - old) * adam_.first_decay;
  }

  HOTOPS_HOST_DEVICE float second_moment(float old, float square) const {
    return old + (square - old) * adam_.second_decay;
  }

  // For the group that holds this element of the table.
  HOTOPS_HOST_DEVICE PhiloxBits random_bits(int64_t element) const {
    return philox(adam_.seed, element / kGroup, static_cast<uint64_t>(*adam_.step));
  }

  HOTOPS_HOST_DEVICE float moved(float value, float first, float second, DType type,
                                 uint32_t random_bits) const {
    return round_stochastically(value - size_ * first / (sqrtf(second) + adam_.epsilon), type,
                                random_bits);
  }

 private:
  const RowAdam& adam_;
  float unscale_;
  float size_;
};

// Updates the row of one entry on the CPU. `Value` is the table's type, and converts to float.
template <class Value>
void row_adam_cpu(const RowAdam& adam, const AdamStep& step, int64_t entry) {
  const int64_t row = adam.rows[entry];
  const auto gradient = [&](int column) {
    return step.unscaled(adam.gradients[entry * adam.width + column]);
  };
  if (adam.rowwise) {
    float squares = 0.F;
    for (int column = 0; column < adam.width; ++column)
      squares += gradient(column) * gradient(column);
    float& second = adam.second_moments[row];
    second = step.second_moment(second, squares / static_cast<float>(adam.width));
  }
  PhiloxBits bits{};
  for (int column = 0; column < adam.width; ++column) {
    const int64_t element = row * adam.width + column;
    const int place = static_cast<int>(element % AdamStep::kGroup);
    if (sizeof(Value) == 2 && (column == 0 || place == 0)) bits = step.random_bits(element);
    float& first = adam.first_moments[element];
    float& second = adam.second_moments[adam.rowwise ? row : element];
    first = step.first_moment(first, gradient(column));
    if (!adam.rowwise) second = step.second_moment(second, gradient(column) * gradient(column));
    Value& value = static_cast<Value*>(adam.table.data)[element];
    value = step.moved(value, first, second, adam.table.type, bits.words[place]);
  }
}

// A row past the table trips an assertion.
void row_adam_cuda(const RowAdam& adam, Stream stream);

}  // namespace hotops::optim
