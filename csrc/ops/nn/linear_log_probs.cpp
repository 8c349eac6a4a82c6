// linear_log_probs: each token's log-probability of its target, without storing all the logits.
//
// Without a reduction, the weight's gradient needs each token's upstream gradient, so the backward
// pass needs the logits. The forward pass keeps some of them, and the rest are computed again.
#include <ATen/core/Reduction.h>
#include <ATen/ops/nll_loss.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include "core/nn/log_probs.h"
#include "ops/common/device.h"
#include "ops/common/matmul.h"
#include "ops/nn/loss_options.h"
#include "ops/nn/token_softmax.h"

namespace hotops::ops {
namespace {

using at::Tensor;

constexpr const char* kLogProbsOp = "linear_log_probs";

struct LogProbOptions {
  LogitTransform transform;
  int64_t ignore_index;
  bool entropy = false;  // whether to return it
  bool statistics = false;
};

// Those that weren't asked for are undefined.
struct LogProbResults {
  Tensor log_probs;
  Tensor entropy;
  Tensor statistics;  // [tokens, kTokenStatistics]

  [[nodiscard]] LogProbResults of(Chunk chunk) const {
    return {chunk.of(log_probs), chunk.of(entropy), chunk.of(statistics)};
  }
};

// Autograd can differentiate the log-probabilities and the entropy.
LogProbResults aten_log_probs(const Tensor& logits, const Tensor& target,
                              const LogProbOptions& options) {
  const Tensor ignored = target.eq(options.ignore_index);
  const Tensor z = options.transform.z(logits, ignored);
  const Tensor log_p = z.log_softmax(1);
  const Tensor losses = at::nll_loss(log_p, target, {}, at::Reduction::None, options.ignore_index);
  LogProbResults results;
  results.log_probs = (-losses).masked_fill(ignored, 0);
  if (options.entropy) results.entropy = aten_entropy(log_p).masked_fill(ignored, 0);
  if (options.statistics) {
    const Tensor is_top1 = z.argmax(1).eq(target).logical_and(losses.isnan().logical_not());
    // The second term is 0 but for log_softmax's rounding, which the first has doubled.
    const Tensor log_sum_sq = (2 * log_p).logsumexp(1) - 2 * log_p.logsumexp(1);
    const Tensor columns =
        at::stack({is_top1.to(z.scalar_type()), z.mean(1), log_sum_sq, -losses}, 1);
    results.statistics = columns.masked_fill(ignored.unsqueeze(1), 0);
  }
  return results;
}

Tensor aten_log_probs_gradient(const TokenUpstream& upstream, const Tensor& logits,
                               const Tensor& target, const LogProbOptions& options) {
  const Tensor ignored = target.eq(options.ignore_index);
  const Tensor z = options.transform.z(logits, ignored);
  const Tensor log_p = z.log_softmax(1);
  Tensor grad_z;
  if (upstream.result.defined()) {
    const Tensor index = target.masked_fill(ignored, 0).unsqueeze(1);
    // 1 - p[t] as the sum of the others, which keeps its precision when p[t] is nearly 1.
    grad_z = log_p.exp().scatter_(1, index, 0);
    grad_z.scatter_(1, index, -grad_z.sum(1, /*keepdim=*/true)).mul_(-upstream.result.unsqueeze(1));
  } else {
    grad_z = at::zeros_like(z);
  }
  if (upstream.entropy.defined()) grad_z.add_(aten_entropy_gradient(upstream.entropy, log_p));
  return options.transform.gradient(grad_z, z, ignored);
}

// Fills those of `results` and `gradient` that are defined.
void log_probs_of_chunk(const Tensor& logits, const Tensor& target, const LogProbResults& results,
                        const TokenUpstream& upstream, const Tensor& gradient,
                        const LogProbOptions& options) {
  if (logits.is_cuda()) {
    const nn::LogProbs problem{logits.size(0),
                               logits.size(1),
                               options.transform.for_kernel(logits),
                               target.const_data_ptr<int64_t>(),
                               options.ignore_index,
                               mutable_floats_of(results.log_probs),
                               mutable_floats_of(results.entropy),
                               mutable_floats_of(results.statistics),
                               upstream.for_kernel(gradient)};
    return on_gpu(logits, [&](auto stream) { nn::log_probs_cuda(problem, stream); });
  }
  for_each_row_block(logits, [&](Chunk block) {
    if (results.log_probs.defined()) {
      const LogProbResults found = aten_log_probs(block.of(logits), block.of(target), options);
      block.of(results.log_probs).copy_(found.log_probs);
      if (options.entropy) block.of(results.entropy).copy_(found.entropy);
      if (options.statistics) block.of(results.statistics).copy_(found.statistics);
    }
    if (!gradient.defined()) return;
    block.of(gradient).copy_(
        aten_log_probs_gradient(upstream.of(block), block.of(logits), block.of(target), options));
  });
}

LinearGradients log_probs_in_chunks(const Head& head, const Tensor& raw_target,
                                    const LogProbResults& results, const TokenUpstream& upstream,
                                    WantedGradients wanted, const KeptLogits& kept,
                                    const LogProbOptions& options) {
  check_tensor(kLogProbsOp, "target", raw_target, {head.input.size(0)}, at::kLong, head.input);
  const Tensor target = raw_target.contiguous();
  const auto visit = [&](Chunk chunk, const Tensor& logits, const Tensor& gradient) {
    log_probs_of_chunk(logits, chunk.of(target), results.of(chunk), upstream.of(chunk),
                       wanted == WantedGradients{} ? Tensor() : gradient, options);
  };
  return chunked_linear(head.input, head.weight, head.bias, wanted, kept, visit);
}

// The three results, the first `kept_tokens` tokens' logits, and the wanted gradients.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> log_probs_forward_kernel(
    const Tensor& input, const Tensor& linear_weight, const OptionalTensor& linear_bias,
    const Tensor& target, double scale, double softcap, int64_t ignore_index, bool entropy,
    bool statistics, c10::SymInt kept_tokens,  // NOLINT(performance-unnecessary-value-param)
    const OptionalTensor& grad_result, WantedGradients wanted) {
  const Head head{input, linear_weight, or_undefined(linear_bias)};
  head.check_operands(kLogProbsOp, wanted);
  const int64_t tokens = input.size(0);
  const int64_t classes = linear_weight.size(0);
  TORCH_CHECK(kept_tokens >= 0 && kept_tokens <= tokens, kLogProbsOp,
              ": expected kept_tokens from 0 to ", tokens, ", but got ", kept_tokens);
  const Tensor kept = empty_on(input, {kept_tokens.expect_int(), KeptLogits::columns(classes)},
                               input.scalar_type());
  kept.slice(1, classes).zero_();

  const LogProbResults results{
      empty_on(input, {tokens}, at::kFloat),
      entropy ? empty_on(input, {tokens}, at::kFloat) : Tensor(),
      statistics ? empty_on(input, {tokens, nn::kTokenStatistics}, at::kFloat) : Tensor()};
  const auto upstream = TokenUpstream::checked(kLogProbsOp, grad_result, {}, input);
  const auto [grad_input, grad_weight, grad_bias] =
      log_probs_in_chunks(head, target, results, upstream, wanted, {kept, /*filled=*/false},
                          {{scale, softcap}, ignore_index, entropy, statistics});
  return {results.log_probs, results.entropy, results.statistics, kept,
          grad_input,        grad_weight,     grad_bias};
}

std::tuple<Tensor, Tensor, Tensor> log_probs_backward_kernel(
    const Tensor& input, const Tensor& linear_weight, const OptionalTensor& linear_bias,
    const Tensor& target, double scale, double softcap, int64_t ignore_index, const Tensor& kept,
    const OptionalTensor& grad_result, const OptionalTensor& grad_entropy, WantedGradients wanted) {
  const Head head{input, linear_weight, or_undefined(linear_bias)};
  head.check_operands(kLogProbsOp, wanted);
  const int64_t kept_tokens = std::min(kept.dim() == 2 ? kept.size(0) : 0, input.size(0));
  check_tensor(kLogProbsOp, "kept", kept, {kept_tokens, KeptLogits::columns(linear_weight.size(0))},
               input.scalar_type(), input);
  const auto upstream = TokenUpstream::checked(kLogProbsOp, grad_result, grad_entropy, input);
  const auto [grad_input, grad_weight, grad_bias] =
      log_probs_in_chunks(head, target, {}, upstream, wanted, {packed(kept), /*filled=*/true},
                          {{scale, softcap}, ignore_index});
  return {grad_input, grad_weight, grad_bias};
}

auto log_probs_forward(const Head& head, const Tensor& target, const LogProbOptions& options,
                       const c10::SymInt& kept_tokens, const Tensor& upstream,
                       WantedGradients wanted) {
  return call_helper<log_probs_forward_kernel>(
      "hotops::_linear_log_probs_forward", head.input, head.weight, if_defined(head.bias), target,
      options.transform.scale, options.transform.softcap, options.ignore_index, options.entropy,
      options.statistics, kept_tokens, if_defined(upstream), wanted);
}

// About half of the tokens, but never more logits than the weight has values.
c10::SymInt tokens_to_keep(const Tensor& input) {
  const c10::SymInt tokens = input.sym_size(0);
  // Symbolic sizes of 2 or more must stay so: a size of 0 or 1 needs a compilation of its own.
  const c10::SymInt most = (tokens / 2 + 1).min(tokens).min(input.sym_size(1));
  const std::optional<int64_t> known = most.maybe_as_int();
  // On a GPU, cutting a matmul in two pays only along its tiles.
  constexpr int64_t kTileRows = 256;
  return known && input.is_cuda() ? c10::SymInt(*known / kTileRows * kTileRows) : most;
}

struct LinearLogProbs : torch::autograd::Function<LinearLogProbs> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                               const OptionalTensor& bias, const Tensor& target,
                               const TokenReduction& reduction, const LogProbOptions& options) {
    const Head head{input, weight, or_undefined(bias)};
    const bool early = reduction.allows_early_gradients(head);
    const auto [log_probs, entropy, statistics, kept, grad_input, grad_weight, grad_bias] =
        early
            ? log_probs_forward(head, target, options, 0, reduction.unit_upstream(), head.learned())
            : log_probs_forward(head, target, options, tokens_to_keep(input), {}, {});
    context->set_materialize_grads(false);
    context->save_for_backward({input, weight, head.bias, target, reduction.counted, kept,
                                grad_input, grad_weight, grad_bias});
    save_wanted(context, head.learned());
    auto& data = context->saved_data;
    data["early"] = early;
    data["reduction"] = reduction.kind;
    data["scale"] = options.transform.scale;
    data["softcap"] = options.transform.softcap;
    data["ignore_index"] = options.ignore_index;
    return only_defined({reduction.of(log_probs), entropy, statistics});
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstreams) {
    const auto upstream = TokenUpstream::received(upstreams);
    if (!upstream.any()) return variable_list(6);
    const variable_list saved = context->get_saved_variables();
    const Head head{saved[0], saved[1], saved[2]};
    const Tensor& target = saved[3];
    auto& data = context->saved_data;
    const LogProbOptions options{{data["scale"].toDouble(), data["softcap"].toDouble()},
                                 data["ignore_index"].toInt(),
                                 /*entropy=*/true};
    const TokenReduction reduction{data["reduction"].toInt(), saved[4]};
    LinearGradients gradients;
    if (upstream.needs_aten()) {
      const auto again = [&](const Head& aliases) {
        const LogProbResults results = aten_log_probs(aliases.logits(), target, options);
        return at::stack({results.log_probs, results.entropy});
      };
      gradients = head_gradients_through_aten(again, head, reduction.spread(upstream));
    } else if (data["early"].toBool() && !upstream.entropy.defined()) {
      gradients = reduction.finish({saved[6], saved[7], saved[8]}, upstream.result);
    } else {
      const TokenUpstream each = reduction.spread(upstream);
      std::tie(gradients[0], gradients[1], gradients[2]) = call_helper<log_probs_backward_kernel>(
          "hotops::_linear_log_probs_backward", head.input, head.weight, if_defined(head.bias),
          target, options.transform.scale, options.transform.softcap, options.ignore_index,
          saved[5], if_defined(each.result), if_defined(each.entropy), saved_wanted(context));
    }
    return {gradients[0], gradients[1], gradients[2], {}, {}, {}};
  }
};

LogProbResults log_probs_of_rows(const Head& head, const Tensor& target, int64_t kind,
                                 const LogProbOptions& options) {
  const auto& [input, weight, bias] = head;
  const TokenReduction reduction{kind, target.ne(options.ignore_index)};
  LogProbResults rows;
  if (!kernels_cover({input, weight, bias})) {
    rows = aten_log_probs(head.logits(), target, options);
  } else if (needs_gradient({input, weight, bias})) {
    const variable_list results =
        LinearLogProbs::apply(input, weight, if_defined(bias), target, reduction, options);
    return {results[0], options.entropy ? results[1] : Tensor(),
            options.statistics ? results.back() : Tensor()};
  } else {
    const auto results = log_probs_forward(head, target, options, 0, {}, {});
    rows = {std::get<0>(results), std::get<1>(results), std::get<2>(results)};
  }
  return {reduction.of(rows.log_probs), rows.entropy, rows.statistics};
}

// The log-probabilities, then the entropy and the statistics if they are asked for.
std::vector<Tensor> linear_log_probs(const Tensor& input, const Tensor& linear_weight,
                                     const Tensor& target, const OptionalTensor& linear_bias,
                                     std::string_view reduction, double temperature,
                                     std::optional<double> softcap, double logit_scale,
                                     int64_t ignore_index, bool return_entropy,
                                     bool return_statistics) {
  const int64_t kind = parse_reduction(kLogProbsOp, reduction);
  const LogProbOptions options{
      LogitTransform::parse(kLogProbsOp, "", logit_scale, softcap, temperature), ignore_index,
      return_entropy, return_statistics};
  Head head{input, linear_weight, or_undefined(linear_bias)};
  head.check(kLogProbsOp);
  TORCH_CHECK_TYPE(at::isIntegralType(target.scalar_type(), /*includeBool=*/false), kLogProbsOp,
                   ": expected a target of class indices, but got ", target.scalar_type());
  const c10::SymIntArrayRef shape = token_shape(input);
  TORCH_CHECK_VALUE(target.sym_sizes() == shape, kLogProbsOp, ": expected a target of shape ",
                    shape, ", but got ", target.sym_sizes());
  check_same_device(kLogProbsOp, "target", target, input);

  head.input = as_rows(input).to(matmul_dtype(input));
  const auto [log_probs, entropy, statistics] =
      log_probs_of_rows(head, target.to(at::kLong).flatten(), kind, options);
  std::vector<Tensor> outputs{kind == at::Reduction::None ? log_probs.view_symint(shape)
                                                          : log_probs};
  if (return_entropy) outputs.push_back(entropy.view_symint(shape));
  for (int64_t index = 0; return_statistics && index < nn::kTokenStatistics; ++index) {
    const Tensor column = statistics.detach().select(1, index);
    const Tensor values = index == 0 ? column.ne(0) : column.clone(at::MemoryFormat::Contiguous);
    outputs.push_back(values.view_symint(shape));
  }
  return outputs;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  const std::string operands =
      "(Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, float scale, "
      "float softcap, int ignore_index, ";
  define_helper<log_probs_forward_kernel>(
      library, "_linear_log_probs_forward",
      operands +
          "bool entropy, bool statistics, SymInt kept_tokens, Tensor? grad_result, "
          "bool[3] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  define_helper<log_probs_backward_kernel>(
      library, "_linear_log_probs_backward",
      operands +
          "Tensor kept, Tensor? grad_result, Tensor? grad_entropy, bool[3] wanted) -> "
          "(Tensor, Tensor, Tensor)");
  define_public<linear_log_probs>(
      library, kLogProbsOp,
      "(Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias=None, "
      "str reduction=\"none\", float temperature=1.0, float? softcap=None, float logit_scale=1.0, "
      "int ignore_index=-100, "
      "bool return_entropy=False, bool return_statistics=False) -> Tensor[]");
}

}  // namespace hotops::ops
