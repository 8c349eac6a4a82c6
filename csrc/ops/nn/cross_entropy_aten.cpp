#include "ops/nn/cross_entropy_aten.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/nll_loss_nd.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>

#include "ops/common/routing.h"

namespace hotops::ops {
namespace {

at::Tensor widened(const at::Tensor& any) {
  return any.defined() && c10::isReducedFloatingType(any.scalar_type()) ? any.to(at::kFloat) : any;
}

// As in torch, probabilities and their class weights promote the loss.
at::ScalarType loss_type(const at::Tensor& input, const at::Tensor& target,
                         const at::Tensor& weight) {
  if (!target.is_floating_point()) return input.scalar_type();
  const at::ScalarType type = c10::promoteTypes(input.scalar_type(), target.scalar_type());
  return weight.defined() ? c10::promoteTypes(type, weight.scalar_type()) : type;
}

// Each token's squared log-sum-exp, weighted and reduced as its loss is.
at::Tensor z_loss_term(const at::Tensor& z, const at::Tensor& target, const at::Tensor& weight,
                       const LossOptions& options) {
  const int64_t class_dim = z.dim() == 1 ? 0 : 1;
  const at::Tensor squares = z.logsumexp(class_dim, /*keepdim=*/true).square();
  if (!target.is_floating_point()) {
    return at::nll_loss_nd((-squares).expand_as(z), target, weight, options.reduction,
                           options.ignore_index);
  }
  const at::Tensor mass = target.movedim(class_dim, -1);
  at::Tensor terms = squares.squeeze(class_dim) * (weight.defined() ? mass * weight : mass).sum(-1);
  if (options.reduction == at::Reduction::None) return terms;
  return options.reduction == at::Reduction::Sum ? terms.sum() : terms.mean();
}

}  // namespace

at::Tensor soft_capped(const at::Tensor& logits, double cap) {
  return cap == 0 ? logits : (logits / cap).tanh() * cap;
}

at::Tensor soft_cap_gradient(const at::Tensor& grad_z, const at::Tensor& z, double cap) {
  return cap == 0 ? grad_z : grad_z * (1 - (z / cap).square());
}

at::Tensor aten_cross_entropy(const at::Tensor& input, const at::Tensor& target,
                              const at::Tensor& weight, const LossOptions& options) {
  if (c10::isReducedFloatingType(input.scalar_type())) {
    const at::Tensor loss =
        aten_cross_entropy(input.to(at::kFloat), widened(target), widened(weight), options);
    return autocast_enabled(input) ? loss : loss.to(loss_type(input, target, weight));
  }
  const at::Tensor z = soft_capped(input, options.softcap);
  at::Tensor loss = at::cross_entropy_loss(z, target, weight, options.reduction,
                                           options.ignore_index, options.label_smoothing);
  if (options.z_loss == 0) return loss;
  return loss + options.z_loss * z_loss_term(z, target, weight, options);
}

at::Tensor aten_cross_entropy_gradient(const at::Tensor& grad_loss, const at::Tensor& logits,
                                       const at::Tensor& target, const at::Tensor& weight,
                                       const LossOptions& options) {
  const at::Tensor z = soft_capped(logits.to(at::kFloat), options.softcap);
  const at::Tensor weights =
      weight.defined() ? weight : at::ones_symint({z.sym_size(1)}, z.options());
  const at::Tensor ignored = target.eq(options.ignore_index).unsqueeze(1);
  const at::Tensor index = target.unsqueeze(1).masked_fill(ignored, 0);
  const at::Tensor target_weight =
      weights.index_select(0, index.squeeze(1)).unsqueeze(1).masked_fill(ignored, 0);

  at::Tensor scale = grad_loss.unsqueeze(-1);
  if (options.reduction == at::Reduction::Mean) scale = scale / target_weight.sum();
  scale = at::where(ignored, 0, scale);

  const at::Tensor target_q = scale * target_weight * (1 - options.label_smoothing);
  at::Tensor softmax_weight = target_q + scale * weights.mean() * options.label_smoothing;
  if (options.z_loss != 0) {
    softmax_weight =
        softmax_weight + scale * target_weight * z.logsumexp(1, true) * (2 * options.z_loss);
  }
  at::Tensor gradient = (z.softmax(1) * softmax_weight).scatter_add_(1, index, -target_q);
  if (options.label_smoothing != 0) {
    gradient = gradient - scale * (weights * options.label_smoothing / z.sym_size(1));
  }
  return soft_cap_gradient(gradient, z, options.softcap).masked_fill_(ignored, 0);
}

}  // namespace hotops::ops
