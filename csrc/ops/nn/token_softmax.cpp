#include "ops/nn/token_softmax.h"

#include <ATen/Parallel.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>

#include "ops/common/without_autocast.h"
#include "ops/nn/cross_entropy_aten.h"

namespace hotops::ops {

LogitTransform LogitTransform::parse(const char* op, const std::string& prefix, double logit_scale,
                                     std::optional<double> softcap, double temperature) {
  TORCH_CHECK_VALUE(temperature > 0 && std::isfinite(temperature), op,
                    ": expected a finite temperature above 0, but got ", temperature);
  TORCH_CHECK_VALUE(logit_scale > 0 && std::isfinite(logit_scale), op, ": expected a finite ",
                    prefix, "logit_scale above 0, but got ", logit_scale);
  const double scale = logit_scale / temperature;
  TORCH_CHECK_VALUE(std::isnormal(static_cast<float>(scale)), op, ": expected ", prefix,
                    "logit_scale / temperature to be within float32's range, but got ", scale);
  return {scale, parse_softcap(op, (prefix + "softcap").c_str(), softcap) / temperature};
}

at::Tensor LogitTransform::z(const at::Tensor& logits, const at::Tensor& skipped) const {
  const at::Tensor x = logits.masked_fill(skipped.unsqueeze(1), 0)
                           .to(c10::promoteTypes(logits.scalar_type(), at::kFloat));
  return soft_capped(scale == 1 ? x : x * scale, softcap);
}

at::Tensor LogitTransform::gradient(const at::Tensor& grad_z, const at::Tensor& z,
                                    const at::Tensor& skipped) const {
  return (soft_cap_gradient(grad_z, z, softcap) * scale).masked_fill_(skipped.unsqueeze(1), 0);
}

nn::Logits LogitTransform::for_kernel(const at::Tensor& logits) const {
  return {reading(logits), logits.stride(0), static_cast<float>(scale),
          static_cast<float>(softcap)};
}

TokenUpstream TokenUpstream::checked(const char* op, const OptionalTensor& result,
                                     const OptionalTensor& entropy, const at::Tensor& input) {
  const auto check = [&](const char* name, const OptionalTensor& gradient) {
    if (gradient) check_tensor(op, name, *gradient, {input.size(0)}, at::kFloat, input);
    return packed(or_undefined(gradient));
  };
  return {check("grad_result", result), check("grad_entropy", entropy)};
}

nn::LogitGradient TokenUpstream::for_kernel(const at::Tensor& gradient) const {
  if (!gradient.defined()) return {};
  return {gradient.mutable_data_ptr(), gradient.stride(0), floats_of(result), floats_of(entropy)};
}

at::Tensor TokenReduction::of(const at::Tensor& results) const {
  if (kind == at::Reduction::None) return results;
  return kind == at::Reduction::Sum ? results.sum() : results.sum() / counted.sum().clamp_min(1);
}

TokenUpstream TokenReduction::spread(const TokenUpstream& upstream) const {
  at::Tensor share = upstream.result;
  if (!share.defined()) return upstream;
  if (kind == at::Reduction::Mean) share = share / counted.sum().clamp_min(1);
  return {share.expand_symint(counted.sym_sizes()), upstream.entropy};
}

bool TokenReduction::allows_early_gradients(const Head& head) const {
  // float16 needs the loss scale before the matmuls.
  if (head.input.scalar_type() == at::kHalf) return false;
  // With a frozen head, a token's upstream gradient only scales its row of the input's gradient.
  return kind != at::Reduction::None || head.learned() == WantedGradients{true, false, false};
}

at::Tensor TokenReduction::unit_upstream() const {
  return spread({at::ones({}, counted.options().dtype(at::kFloat)), {}}).result;
}

LinearGradients TokenReduction::finish(const LinearGradients& early,
                                       const at::Tensor& upstream) const {
  if (kind != at::Reduction::None) return times_upstream(early, upstream);
  return times_upstream(early, upstream.masked_fill(counted.logical_not(), 0));
}

at::Tensor times_probability(const at::Tensor& p, const at::Tensor& values) {
  return p * values.masked_fill(p == 0, 0);
}

at::Tensor aten_entropy(const at::Tensor& log_p) {
  return -times_probability(log_p.exp(), log_p).sum(1);
}

at::Tensor aten_entropy_gradient(const at::Tensor& upstream, const at::Tensor& log_p) {
  const at::Tensor p = log_p.exp();
  const at::Tensor terms = times_probability(p, log_p);
  return upstream.unsqueeze(1) * (p * terms.sum(1, /*keepdim=*/true) - terms);
}

void for_each_row_block(const at::Tensor& logits, FunctionRef<void(Chunk)> body) {
  constexpr int64_t kBlockValues = int64_t{1} << 20;
  const int64_t rows = logits.size(0);
  // torch's softmax and sums give each thread whole rows.
  const int64_t step = std::max<int64_t>(kBlockValues / logits.size(1), at::get_num_threads());
  for (int64_t first = 0; first < rows; first += step) body({first, std::min(step, rows - first)});
}

LinearGradients head_gradients_through_aten(FunctionRef<at::Tensor(const Head&)> forward,
                                            const Head& head, const TokenUpstream& upstream) {
  const WithoutAutocast guard;
  const auto or_zeros = [&](const at::Tensor& gradient) {
    if (gradient.defined()) return gradient;
    return at::zeros_symint({head.input.sym_size(0)}, head.input.options().dtype(at::kFloat));
  };
  const variable_list gradients = gradients_through_aten(
      [&](const variable_list& inputs) {
        return forward({inputs[0], inputs[1], inputs[2]});
      },
      {head.input, head.weight, head.bias},
      at::stack({or_zeros(upstream.result), or_zeros(upstream.entropy)}));
  return {gradients[0], gradients[1], gradients[2]};
}

}  // namespace hotops::ops
