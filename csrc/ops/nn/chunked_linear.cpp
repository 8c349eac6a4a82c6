#include "ops/nn/chunked_linear.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "core/nn/cross_entropy.h"
#include "ops/common/column_sums.h"
#include "ops/common/device.h"
#include "ops/common/matmul.h"
#include "ops/common/scale_rows.h"
#include "ops/common/without_autocast.h"

namespace hotops::ops {
namespace {

using at::Tensor;

constexpr int64_t kCpuChunkTokens = 1024;
constexpr int64_t kGpuChunkTokens = 4096;
// A GEMM that writes this many bytes of logits runs near its full speed.
constexpr int64_t kEnoughLogitBytes = int64_t{500} << 20;
// A 16-bit weight's gradient is accumulated in its own dtype for up to this many chunks. That saves
// a float32 copy of it, for 1.6 times the error of rounding once.
constexpr int64_t kMostRoundings = 4;
constexpr int64_t kClassTile = 128;

int64_t chunk_tokens(const Tensor& input, int64_t classes) {
  int64_t tokens = kCpuChunkTokens;
  if (input.is_cuda()) {
    const int64_t enough = std::max(kEnoughLogitBytes / (classes * input.element_size()),
                                    ceil_div(input.size(0), kMostRoundings));
    on_gpu(input, [&](auto stream) {
      tokens = nn::linear_loss_chunk_cuda(std::clamp<int64_t>(enough, 1, kGpuChunkTokens), stream);
    });
  }
  return std::min(tokens, input.size(0));
}

// Unaligned rows of logits make the matmuls six times as slow. The added classes have zero
// weights, and their gradient is set to 0: an input that isn't finite makes their logits NaN.
int64_t padded_classes(const Tensor& weight) {
  constexpr int64_t kAligned = 8;
  const int64_t classes = weight.size(0);
  return weight.is_cuda() && classes % kAligned != 0 ? KeptLogits::columns(classes) : classes;
}

Tensor padded(const Tensor& parameter, int64_t rows, at::ScalarType type) {
  if (!parameter.defined() || parameter.size(0) == rows) return as_type(parameter, type);
  at::DimVector shape(parameter.sizes());
  shape[0] = rows;
  Tensor copy = empty_on(parameter, shape, type);
  copy.slice(0, 0, parameter.size(0)).copy_(parameter);
  copy.slice(0, parameter.size(0)).zero_();
  return copy;
}

// The parameters' gradients come padded, and in the dtype that they were summed in.
LinearGradients run_chunks(const Tensor& input, const Tensor& raw_weight, const Tensor& raw_bias,
                           WantedGradients wanted, MakeGradient make, GradientTypes types) {
  const at::ScalarType type = input.scalar_type();
  const at::ScalarType wide = c10::promoteTypes(type, at::kFloat);
  const int64_t tokens = input.size(0);
  const int64_t step = chunk_tokens(input, raw_weight.size(0));
  const PaddedLinear layer(raw_weight, raw_bias, type);
  const Tensor& weight = layer.weight;
  const int64_t columns = weight.size(0);

  Tensor grad_input;
  Tensor grad_weight;
  Tensor grad_bias;
  if (wanted[0])
    grad_input =
        empty_on(input, input.sizes(), types.wide ? wide : types.grad_input_dtype.value_or(type));
  if (wanted[1]) {
    const bool stays_narrow =
        !types.wide && tokens <= kMostRoundings * step && raw_weight.scalar_type() == type;
    grad_weight = empty_on(input, weight.sizes(), stays_narrow ? type : wide);
    if (tokens == 0) grad_weight.zero_();
  }
  if (wanted[2]) grad_bias = at::zeros({columns}, input.options().dtype(wide));

  const Tensor buffer = empty_on(input, {step, columns}, type);
  for (int64_t first = 0; first < tokens; first += step) {
    const Chunk chunk{first, std::min(step, tokens - first)};
    Tensor x = chunk.of(input);
    const Tensor logits = buffer.narrow(0, 0, chunk.count);
    const Tensor factors = make(chunk, layer, logits);
    if (columns > layer.classes && wanted != WantedGradients{})
      logits.slice(1, layer.classes).zero_();
    if (factors.defined()) {
      if (wanted[0]) scale_rows_into(chunk.of(grad_input), gemm_as(wide, logits, weight), factors);
      if (wanted[1]) x = scale_rows_into(x.new_empty(x.sizes()), x, factors);
    } else if (wanted[0]) {
      gemm_into(chunk.of(grad_input), logits, weight, /*accumulate=*/false);
    }
    if (wanted[1]) gemm_into(grad_weight, logits.t(), x, /*accumulate=*/first > 0);
    if (wanted[2]) grad_bias.add_(column_sums(logits, wide));
  }
  return {grad_input, grad_weight, grad_bias};
}

}  // namespace

PaddedLinear::PaddedLinear(const Tensor& raw_weight, const Tensor& raw_bias, at::ScalarType type)
    : classes(raw_weight.size(0)),
      weight(padded(raw_weight, padded_classes(raw_weight), type)),
      bias(padded(raw_bias, weight.size(0), type)) {}

Tensor PaddedLinear::logits(const Tensor& input) const {
  const Tensor all = empty_on(input, {input.size(0), weight.size(0)}, weight.scalar_type());
  linear_forward_into(all, input, weight, bias);
  return all.slice(1, 0, classes);
}

int64_t KeptLogits::columns(int64_t classes) { return ceil_div(classes, kClassTile) * kClassTile; }

LinearGradients chunked_linear(const Tensor& input, const Tensor& weight, const Tensor& bias,
                               WantedGradients wanted,
                               FunctionRef<void(Chunk, const Tensor&)> visit,
                               std::optional<at::ScalarType> grad_input_dtype) {
  const auto in_place = [&](Chunk chunk, const Tensor& logits, const Tensor& /*gradient*/) {
    visit(chunk, logits);
  };
  return chunked_linear(input, weight, bias, wanted, KeptLogits{}, in_place, grad_input_dtype);
}

LinearGradients chunked_linear(const Tensor& input, const Tensor& weight, const Tensor& bias,
                               WantedGradients wanted, const KeptLogits& kept, KeepingVisit visit,
                               std::optional<at::ScalarType> grad_input_dtype) {
  const Tensor x = packed(input);
  const int64_t kept_tokens = kept.values.defined() ? kept.values.size(0) : 0;
  const auto make = [&](Chunk chunk, const PaddedLinear& layer, const Tensor& logits) {
    const int64_t split = std::clamp<int64_t>(kept_tokens - chunk.first, 0, chunk.count);
    const auto unpadded = [&](const Tensor& rows) { return rows.slice(1, 0, layer.classes); };
    if (split > 0) {
      const Chunk part{chunk.first, split};
      const Tensor stored = part.of(kept.values).slice(1, 0, logits.size(1));
      if (!kept.filled) linear_forward_into(stored, part.of(x), layer.weight, layer.bias);
      visit(part, unpadded(stored), unpadded(logits.slice(0, 0, split)));
    }
    if (split < chunk.count) {
      const Chunk part{chunk.first + split, chunk.count - split};
      linear_forward_into(logits.slice(0, split), part.of(x), layer.weight, layer.bias);
      const Tensor fresh = unpadded(logits.slice(0, split));
      visit(part, fresh, fresh);
    }
    return Tensor();
  };
  return chunked_gradients(x, weight, bias, wanted, make, {false, grad_input_dtype});
}

LinearGradients chunked_gradients(const Tensor& input, const Tensor& weight, const Tensor& bias,
                                  WantedGradients wanted, MakeGradient make, GradientTypes types) {
  const WithoutAutocast guard;
  // The logits are freed before the rounded copies are made.
  const auto [grad_input, grad_weight, grad_bias] =
      run_chunks(packed(input), weight, bias, wanted, make, types);
  const auto like = [&](const Tensor& gradient, const Tensor& parameter) {
    if (!gradient.defined()) return gradient;
    return gradient.narrow(0, 0, parameter.size(0))
        .to(types.wide ? at::kFloat : parameter.scalar_type());
  };
  return {grad_input, like(grad_weight, weight), like(grad_bias, bias)};
}

}  // namespace hotops::ops
