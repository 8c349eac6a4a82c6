// Cross-entropy when each rank holds a shard of the vocabulary. Python runs the collectives between
// these ops:
//
//   _sharded_loss_statistics    each row's statistics over this rank's classes
//   all-reduce                  the maximum
//   _sharded_loss_sums          the statistics' sums, relative to that maximum
//   all-reduce                  those sums
//   _sharded_loss_finish        each row's loss, and what the backward op needs
//   _sharded_loss_backward      the gradients from this rank's classes
//
// `input` is the logits or, with a `linear_weight`, the input of the layer that makes them. Results
// are float32, or float64 for a float64 input. The notation is that of core/nn/cross_entropy.h.
#include <ATen/ops/log.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include <limits>

#include "ops/common/device.h"
#include "ops/nn/chunked_linear.h"
#include "ops/nn/cross_entropy_impl.h"

namespace hotops::ops {
namespace {

using at::Tensor;

constexpr const char* kShardedLoss = "sharded cross_entropy";
constexpr int64_t kStatistics = sizeof(nn::RowStatistics<float>) / sizeof(float);

at::ScalarType sum_dtype(const Tensor& input) {
  TORCH_CHECK_TYPE(is_kernel_dtype(input.scalar_type()) || input.scalar_type() == at::kDouble,
                   kShardedLoss, ": expected floating-point values, but got ", input.scalar_type());
  return c10::promoteTypes(input.scalar_type(), at::kFloat);
}

double lowest_value(const Tensor& values) {
  return values.scalar_type() == at::kDouble ? std::numeric_limits<double>::lowest()
                                             : std::numeric_limits<float>::lowest();
}

// q * values, where a q of 0 also cancels an infinite value.
Tensor times_q(const Tensor& q, const Tensor& values) { return at::where(q == 0, 0, q * values); }

// The targets, and the weights of all classes.
struct Labels {
  // `rows` is a tensor with a row for each token.
  Labels(const Tensor& rows, const Tensor& raw_target, const Tensor& raw_weight,
         const LossOptions& options)
      : target(raw_target.contiguous()), weight(raw_weight.contiguous()), options(options) {
    TORCH_CHECK(weight.numel() >= 1, kShardedLoss, ": expected at least one class");
    check_tensor(kShardedLoss, "target", target, {rows.size(0)}, at::kLong, rows);
    check_tensor(kShardedLoss, "weight", weight, {weight.numel()}, sum_dtype(rows), rows);
  }

  [[nodiscard]] Tensor ignored(Chunk chunk) const {
    return chunk.of(target).eq(options.ignore_index);
  }

  // w[t], or 0 where the row is ignored.
  [[nodiscard]] Tensor target_weights(Chunk chunk) const {
    const Tensor index = chunk.of(target).clamp(0, weight.numel() - 1);
    return weight.index_select(0, index).masked_fill_(ignored(chunk), 0);
  }

  [[nodiscard]] double uniform_q() const {
    return options.label_smoothing / static_cast<double>(weight.numel());
  }

  Tensor target;
  Tensor weight;
  LossOptions options;
};

// The two passes over a chunk of this rank's logits: on the kernels where they apply, and otherwise
// composed from ATen.
class VocabularyShard {
 public:
  VocabularyShard(const Tensor& input, const OptionalTensor& linear_weight,
                  const OptionalTensor& linear_bias, const Tensor& target, const Tensor& weight,
                  int64_t first_class, const LossOptions& options)
      : columns_(checked_columns(input, linear_weight, linear_bias)),
        first_class_(first_class),
        labels_(input, target, weight, options) {
    TORCH_CHECK(first_class >= 0 && first_class <= weight.numel() - columns_, kShardedLoss,
                ": expected a shard within ", weight.numel(), " classes, but got ", columns_,
                " from ", first_class);
  }

  [[nodiscard]] bool empty() const { return columns_ == 0 || labels_.target.numel() == 0; }

  void write_statistics(Chunk chunk, const Tensor& logits, const Tensor& statistics) const {
    if (runs_on_kernel(logits)) {
      const Tensor weight_sum = own_weights().sum();
      auto* rows = static_cast<nn::RowStatistics<float>*>(statistics.mutable_data_ptr());
      return on_gpu(logits, [&](auto stream) {
        nn::cross_entropy_statistics_cuda(problem(chunk, logits), {nullptr, floats_of(weight_sum)},
                                          rows + chunk.first, stream);
      });
    }
    const Tensor z = capped(logits);
    const Tensor max = z.amax(1).clamp_min_(lowest_value(z));
    const Tensor below_max = max.unsqueeze(1) - z;
    const Tensor q = dense_q(chunk);
    chunk.of(statistics)
        .copy_(at::stack(
            {max, below_max.neg().exp_().sum(1), times_q(q, below_max).sum(1), q.sum(1)}, 1));
  }

  // `gradient` has the logits' strides, and may be the logits.
  void write_gradient(Chunk chunk, const Tensor& logits, const Tensor& row_terms,
                      const Tensor& upstream, const Tensor& gradient) const {
    if (runs_on_kernel(logits)) {
      const auto* terms = static_cast<const nn::RowGradient*>(row_terms.const_data_ptr());
      return on_gpu(logits, [&](auto stream) {
        nn::cross_entropy_backward_cuda(problem(chunk, logits), terms + chunk.first,
                                        upstream_of(chunk.of(upstream)), writing(gradient), stream);
      });
    }
    const auto term = [&](int64_t index) { return chunk.of(row_terms).narrow(1, index, 1); };
    const Tensor z = capped(logits);
    const Tensor grad_z = (z - term(0)).exp_().mul_(term(1)).sub_(dense_q(chunk));
    grad_z.mul_(term(2) * chunk.of(upstream).unsqueeze(1));
    gradient.copy_(soft_cap_gradient(grad_z, z, labels_.options.softcap)
                       .masked_fill_(labels_.ignored(chunk).unsqueeze(1), 0));
  }

 private:
  static int64_t checked_columns(const Tensor& input, const OptionalTensor& linear_weight,
                                 const OptionalTensor& linear_bias) {
    TORCH_CHECK(input.dim() == 2, kShardedLoss, ": expected a matrix, but got ", input.sizes());
    TORCH_CHECK(linear_weight ? linear_weight->dim() == 2 : !linear_bias, kShardedLoss,
                ": expected linear_weight to be a matrix, or absent together with linear_bias");
    if (!linear_weight) return input.size(1);
    const int64_t columns = linear_weight->size(0);
    const auto check = [&](const char* name, const Tensor& parameter, at::IntArrayRef shape) {
      sum_dtype(parameter);
      check_tensor(kShardedLoss, name, parameter, shape, parameter.scalar_type(), input);
    };
    check("linear_weight", *linear_weight, {columns, input.size(1)});
    if (linear_bias) check("linear_bias", *linear_bias, {columns});
    return columns;
  }

  [[nodiscard]] nn::CrossEntropy problem(Chunk chunk, const Tensor& logits) const {
    nn::CrossEntropy problem =
        kernel_problem(logits, chunk.of(labels_.target), labels_.weight, labels_.options);
    problem.first_class = first_class_;
    problem.classes = labels_.weight.numel();
    return problem;
  }

  [[nodiscard]] Tensor own_weights() const {
    return labels_.weight.narrow(0, first_class_, columns_);
  }

  [[nodiscard]] Tensor capped(const Tensor& logits) const {
    return soft_capped(logits.to(sum_dtype(logits)), labels_.options.softcap);
  }

  [[nodiscard]] Tensor dense_q(Chunk chunk) const {
    const Tensor column = chunk.of(labels_.target) - first_class_;
    const Tensor nearest = column.clamp(0, columns_ - 1);
    const Tensor target_q = labels_.target_weights(chunk).masked_fill_(nearest != column, 0) *
                            (1 - labels_.options.label_smoothing);
    return (own_weights() * labels_.uniform_q())
        .repeat({chunk.count, 1})
        .scatter_add_(1, nearest.unsqueeze(1), target_q.unsqueeze(1));
  }

  int64_t columns_;
  int64_t first_class_;
  Labels labels_;
};

// Returns [rows, 4]: each row's nn::RowStatistics.
Tensor shard_statistics(const Tensor& input, const OptionalTensor& linear_weight,
                        const OptionalTensor& linear_bias, const Tensor& target,
                        const Tensor& weight, int64_t first_class, int64_t reduction,
                        int64_t ignore_index, double label_smoothing, double z_loss,
                        double softcap) {
  const VocabularyShard shard(input, linear_weight, linear_bias, target, weight, first_class,
                              {reduction, ignore_index, label_smoothing, z_loss, softcap});
  Tensor statistics = empty_on(input, {input.size(0), kStatistics}, sum_dtype(input));
  const auto write = [&](Chunk chunk, const Tensor& logits) {
    shard.write_statistics(chunk, logits, statistics);
  };
  if (shard.empty()) {
    statistics.zero_().select(1, 0).fill_(lowest_value(statistics));
  } else if (linear_weight) {
    chunked_linear(input, *linear_weight, or_undefined(linear_bias), {}, write);
  } else {
    write({0, input.size(0)}, input.contiguous());
  }
  return statistics;
}

// Returns [2, rows]: exp_sum and gap, as if `max` were this shard's maximum.
Tensor shard_sums(const Tensor& statistics, const Tensor& max) {
  check_tensor(kShardedLoss, "max", max, {max.numel()}, sum_dtype(max), max);
  check_tensor(kShardedLoss, "statistics", statistics, {max.numel(), kStatistics},
               max.scalar_type(), max);
  const std::vector<Tensor> fields = statistics.unbind(1);
  const nn::RowStatistics<Tensor> own{fields[0], fields[1], fields[2], fields[3]};
  const Tensor rise = max - own.max;
  return at::stack({own.exp_sum * rise.neg().exp_(), own.gap + times_q(own.q_sum, rise)});
}

// Returns each row's loss, its nn::RowGradient and its weight in a mean.
std::tuple<Tensor, Tensor, Tensor> finish_shards(const Tensor& max, const Tensor& sums,
                                                 const Tensor& target, const Tensor& weight,
                                                 int64_t reduction, int64_t ignore_index,
                                                 double label_smoothing, double z_loss,
                                                 double softcap) {
  check_tensor(kShardedLoss, "max", max, {max.numel()}, sum_dtype(max), max);
  check_tensor(kShardedLoss, "sums", sums, {2, max.numel()}, max.scalar_type(), max);
  const Labels labels(max, target, weight,
                      {reduction, ignore_index, label_smoothing, z_loss, softcap});
  const Chunk all{0, max.numel()};
  const Tensor weights = labels.target_weights(all);
  const Tensor q_sum = weights * (1 - label_smoothing) + labels.weight.sum() * labels.uniform_q();
  const auto [losses, softmax_weight] =
      nn::row_loss<Tensor>({max, sums[0], sums[1], q_sum}, weights, z_loss);
  return {losses.masked_fill(labels.ignored(all), 0),
          at::stack({max, softmax_weight / sums[0], max.new_ones(max.sizes())}, 1), weights};
}

// With a linear layer, the input's gradient is this shard's term of a sum over the ranks, and so
// stays in float32.
std::tuple<Tensor, Tensor, Tensor> shard_backward(
    const Tensor& grad_losses, const Tensor& row_terms, const Tensor& input,
    const OptionalTensor& linear_weight, const OptionalTensor& linear_bias, const Tensor& target,
    const Tensor& weight, int64_t first_class, WantedGradients wanted, int64_t reduction,
    int64_t ignore_index, double label_smoothing, double z_loss, double softcap) {
  const VocabularyShard shard(input, linear_weight, linear_bias, target, weight, first_class,
                              {reduction, ignore_index, label_smoothing, z_loss, softcap});
  const int64_t rows = input.size(0);
  const at::ScalarType wide = sum_dtype(input);
  check_tensor(kShardedLoss, "grad_losses", grad_losses, {rows}, wide, input);
  check_tensor(kShardedLoss, "row_terms", row_terms, {rows, kCrossEntropyRowTerms}, wide, input);
  TORCH_CHECK((linear_weight || !wanted[1]) && (linear_bias || !wanted[2]), kShardedLoss,
              ": the gradient of an absent parameter was asked for");
  const Tensor terms = row_terms.contiguous();
  if (!linear_weight) {
    const Tensor gradient = empty_on(input, input.sizes(), input.scalar_type());
    if (!shard.empty())
      shard.write_gradient({0, rows}, packed(input), terms, grad_losses, gradient);
    return {gradient, {}, {}};
  }
  if (shard.empty()) {
    const auto zeros = [](const Tensor& like) { return like.new_zeros(like.sizes()); };
    return {wanted[0] ? zeros(input).to(wide) : Tensor(),
            wanted[1] ? zeros(*linear_weight) : Tensor(),
            wanted[2] ? zeros(or_undefined(linear_bias)) : Tensor()};
  }
  const auto overwrite = [&](Chunk chunk, const Tensor& logits) {
    shard.write_gradient(chunk, logits, terms, grad_losses, logits);
  };
  const auto [grad_input, grad_weight, grad_bias] =
      chunked_linear(input, *linear_weight, or_undefined(linear_bias), wanted, overwrite, wide);
  return {grad_input, grad_weight, grad_bias};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  const std::string options = kLossOptionsSchema;
  const std::string shard =
      "Tensor input, Tensor? linear_weight, Tensor? linear_bias, Tensor target, Tensor weight, "
      "int first_class, ";
  define_helper<shard_statistics>(library, "_sharded_loss_statistics",
                                  "(" + shard + options + ") -> Tensor");
  define_helper<shard_sums>(library, "_sharded_loss_sums",
                            "(Tensor statistics, Tensor max) -> Tensor");
  define_helper<finish_shards>(library, "_sharded_loss_finish",
                               "(Tensor max, Tensor sums, Tensor target, Tensor weight, " +
                                   options + ") -> (Tensor, Tensor, Tensor)");
  define_helper<shard_backward>(library, "_sharded_loss_backward",
                                "(Tensor grad_losses, Tensor row_terms, " + shard +
                                    "bool[3] wanted, " + options + ") -> (Tensor, Tensor, Tensor)");
}

}  // namespace hotops::ops
