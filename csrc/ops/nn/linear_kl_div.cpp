// linear_kl_div: the divergence between a student's and a teacher's next-token distributions,
// without storing all the logits of either. core/nn/kl_div.h has the formulas.
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "core/nn/kl_div.h"
#include "ops/common/device.h"
#include "ops/common/matmul.h"
#include "ops/nn/loss_options.h"
#include "ops/nn/token_softmax.h"

namespace hotops::ops {
namespace {

using at::Tensor;

constexpr const char* kKlDivOp = "linear_kl_div";
constexpr HeadNames kTeacherNames{"teacher_input", "teacher_weight", "teacher_bias"};

struct KlDivOptions {
  LogitTransform student;
  LogitTransform teacher;
  double beta;
  bool entropy = false;  // whether to return it
};

struct KlDivResults {
  Tensor divergence;
  Tensor entropy;  // undefined unless it was asked for
};

// The divergence composed from ATen. Autograd can differentiate results().
class AtenKlDiv {
 public:
  AtenKlDiv(const Tensor& student, const Tensor& teacher, const Tensor& mask,
            const KlDivOptions& options)
      : options_(options),
        skipped_(mask.logical_not()),
        z_(options.student.z(student, skipped_)),
        log_s_(z_.log_softmax(1)),
        log_t_(options.teacher.z(teacher, skipped_).log_softmax(1)),
        log_m_(log_mixture()) {}

  [[nodiscard]] KlDivResults results() const {
    const double beta = options_.beta;
    Tensor divergence = terms(beta == 0 ? log_t_ : log_s_).sum(1);
    if (beta != 0 && beta != 1) divergence = (1 - beta) * divergence + beta * terms(log_t_).sum(1);
    return {divergence.masked_fill(skipped_, 0),
            options_.entropy ? aten_entropy(log_s_).masked_fill(skipped_, 0) : Tensor()};
  }

  [[nodiscard]] Tensor gradient(const TokenUpstream& upstream) const {
    Tensor grad_z = upstream.result.defined() ? upstream.result.unsqueeze(1) * unit_gradient()
                                              : at::zeros_like(z_);
    if (upstream.entropy.defined()) grad_z.add_(aten_entropy_gradient(upstream.entropy, log_s_));
    return options_.student.gradient(grad_z, z_, skipped_);
  }

 private:
  [[nodiscard]] Tensor log_mixture() const {
    const double beta = options_.beta;
    if (beta == 0) return log_s_;
    if (beta == 1) return log_t_;
    // The gradient of logaddexp is NaN where both terms are -inf.
    constexpr double kFloor = -1e30;
    return (log_s_.clamp_min(kFloor) + std::log1p(-beta)).logaddexp(log_t_ + std::log(beta));
  }

  // Each class's part of KL(p || m).
  [[nodiscard]] Tensor terms(const Tensor& log_p) const {
    return times_probability(log_p.exp(), log_p - log_m_);
  }

  [[nodiscard]] Tensor unit_gradient() const {
    if (options_.beta == 0) return log_s_.exp() - log_t_.exp();
    const Tensor parts = terms(log_s_);
    const double share = options_.beta == 1 ? 1 : 1 - options_.beta;
    return share * (parts - log_s_.exp() * parts.sum(1, /*keepdim=*/true));
  }

  KlDivOptions options_;
  Tensor skipped_;
  Tensor z_;
  Tensor log_s_;
  Tensor log_t_;
  Tensor log_m_;
};

// Fills `results`. With `differentiates`, also replaces the student's logits by their gradient.
void kl_div_of_chunk(const Tensor& student, const Tensor& teacher, const Tensor& mask,
                     const KlDivResults& results, const TokenUpstream& upstream,
                     bool differentiates, const KlDivOptions& options) {
  if (student.is_cuda()) {
    const nn::KlDiv problem{student.size(0),
                            student.size(1),
                            options.student.for_kernel(student),
                            options.teacher.for_kernel(teacher),
                            mask.const_data_ptr<bool>(),
                            static_cast<float>(options.beta),
                            static_cast<float>(1 - options.beta),
                            mutable_floats_of(results.divergence),
                            mutable_floats_of(results.entropy),
                            upstream.for_kernel(differentiates ? student : Tensor())};
    return on_gpu(student, [&](auto stream) { nn::kl_div_cuda(problem, stream); });
  }
  for_each_row_block(student, [&](Chunk block) {
    const AtenKlDiv rows(block.of(student), block.of(teacher), block.of(mask), options);
    const KlDivResults found = rows.results();
    block.of(results.divergence).copy_(found.divergence);
    if (options.entropy) block.of(results.entropy).copy_(found.entropy);
    if (differentiates) block.of(student).copy_(rows.gradient(upstream.of(block)));
  });
}

// Serves both passes: each token's divergence and entropy, and the student's wanted gradients.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> kl_div_kernel(
    const Tensor& input, const Tensor& linear_weight, const OptionalTensor& linear_bias,
    const Tensor& teacher_input, const Tensor& teacher_weight, const OptionalTensor& teacher_bias,
    const Tensor& mask, const OptionalTensor& grad_result, const OptionalTensor& grad_entropy,
    WantedGradients wanted, double scale, double softcap, double teacher_scale,
    double teacher_softcap, double beta, bool entropy) {
  const Head student{input, linear_weight, or_undefined(linear_bias)};
  const Head teacher{teacher_input, teacher_weight, or_undefined(teacher_bias)};
  student.check_operands(kKlDivOp, wanted);
  teacher.check_operands(kKlDivOp, {}, kTeacherNames);
  const int64_t tokens = input.size(0);
  const int64_t teacher_features = teacher_input.size(1);
  check_tensor(kKlDivOp, "teacher_input", teacher_input, {tokens, teacher_features},
               input.scalar_type(), input);
  check_tensor(kKlDivOp, "teacher_weight", teacher_weight,
               {linear_weight.size(0), teacher_features}, teacher_weight.scalar_type(), input);
  check_tensor(kKlDivOp, "mask", mask, {tokens}, at::kBool, input);
  const auto upstream = TokenUpstream::checked(kKlDivOp, grad_result, grad_entropy, input);

  const KlDivOptions options{{scale, softcap}, {teacher_scale, teacher_softcap}, beta, entropy};
  const KlDivResults results{empty_on(input, {tokens}, at::kFloat),
                             entropy ? empty_on(input, {tokens}, at::kFloat) : Tensor()};
  const PaddedLinear teacher_layer(teacher.weight, teacher.bias, input.scalar_type());
  const Tensor teacher_rows = packed(teacher_input);
  const Tensor counted = mask.contiguous();
  const auto [grad_input, grad_weight, grad_bias] = chunked_linear(
      input, student.weight, student.bias, wanted, [&](Chunk chunk, const Tensor& logits) {
        kl_div_of_chunk(logits, teacher_layer.logits(chunk.of(teacher_rows)), chunk.of(counted),
                        {chunk.of(results.divergence), chunk.of(results.entropy)},
                        upstream.of(chunk), wanted != WantedGradients{}, options);
      });
  return {results.divergence, results.entropy, grad_input, grad_weight, grad_bias};
}

std::pair<KlDivResults, LinearGradients> kl_div_in_chunks(const Head& student, const Head& teacher,
                                                          const Tensor& mask,
                                                          const TokenUpstream& upstream,
                                                          WantedGradients wanted,
                                                          const KlDivOptions& options) {
  const auto [divergence, entropy, grad_input, grad_weight, grad_bias] = call_helper<kl_div_kernel>(
      "hotops::_linear_kl_div", student.input, student.weight, if_defined(student.bias),
      teacher.input, teacher.weight, if_defined(teacher.bias), mask, if_defined(upstream.result),
      if_defined(upstream.entropy), wanted, options.student.scale, options.student.softcap,
      options.teacher.scale, options.teacher.softcap, options.beta, options.entropy);
  return {{divergence, entropy}, {grad_input, grad_weight, grad_bias}};
}

// A teacher often runs in inference mode, whose tensors autograd refuses to save.
Tensor saveable(const Tensor& tensor) {
  return tensor.defined() && tensor.is_inference() ? tensor.clone() : tensor;
}

struct LinearKlDiv : torch::autograd::Function<LinearKlDiv> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                               const OptionalTensor& bias, const Head& teacher,
                               const TokenReduction& reduction, const KlDivOptions& options) {
    const Head student{input, weight, or_undefined(bias)};
    const WantedGradients wanted = student.learned();
    const Tensor& mask = reduction.counted;
    const bool early = reduction.allows_early_gradients(student);
    const TokenUpstream upstream{early ? reduction.unit_upstream() : Tensor(), {}};
    const auto [rows, gradients] = kl_div_in_chunks(student, teacher, mask, upstream,
                                                    early ? wanted : WantedGradients{}, options);

    context->set_materialize_grads(false);
    context->save_for_backward({input, weight, student.bias, saveable(teacher.input),
                                saveable(teacher.weight), saveable(teacher.bias), mask,
                                gradients[0], gradients[1], gradients[2]});
    save_wanted(context, wanted);
    auto& data = context->saved_data;
    data["early"] = early;
    data["reduction"] = reduction.kind;
    data["scale"] = options.student.scale;
    data["softcap"] = options.student.softcap;
    data["teacher_scale"] = options.teacher.scale;
    data["teacher_softcap"] = options.teacher.softcap;
    data["beta"] = options.beta;
    return only_defined({reduction.of(rows.divergence), rows.entropy});
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstreams) {
    const auto upstream = TokenUpstream::received(upstreams);
    if (!upstream.any()) return variable_list(6);
    const variable_list saved = context->get_saved_variables();
    const Head student{saved[0], saved[1], saved[2]};
    const Head teacher{saved[3], saved[4], saved[5]};
    const Tensor& mask = saved[6];
    auto& data = context->saved_data;
    const TokenReduction reduction{data["reduction"].toInt(), mask};
    const KlDivOptions options{
        {data["scale"].toDouble(), data["softcap"].toDouble()},
        {data["teacher_scale"].toDouble(), data["teacher_softcap"].toDouble()},
        data["beta"].toDouble(),
        /*entropy=*/true};
    LinearGradients gradients;
    if (upstream.needs_aten()) {
      const auto again = [&](const Head& aliases) {
        const KlDivResults rows =
            AtenKlDiv(aliases.logits(), teacher.logits(), mask, options).results();
        return at::stack({rows.divergence, rows.entropy});
      };
      gradients = head_gradients_through_aten(again, student, reduction.spread(upstream));
    } else if (data["early"].toBool() && !upstream.entropy.defined()) {
      gradients = reduction.finish({saved[7], saved[8], saved[9]}, upstream.result);
    } else {
      gradients = kl_div_in_chunks(student, teacher, mask, reduction.spread(upstream),
                                   saved_wanted(context), options)
                      .second;
    }
    return {gradients[0], gradients[1], gradients[2], {}, {}, {}};
  }
};

KlDivResults kl_div_of_rows(const Head& student, const Head& teacher,
                            const TokenReduction& reduction, const KlDivOptions& options) {
  const auto& [input, weight, bias] = student;
  KlDivResults rows;
  if (!kernels_cover({input, weight, bias, teacher.input, teacher.weight, teacher.bias})) {
    rows = AtenKlDiv(student.logits(), teacher.logits(), reduction.counted, options).results();
  } else if (needs_gradient({input, weight, bias})) {
    const variable_list results =
        LinearKlDiv::apply(input, weight, if_defined(bias), teacher, reduction, options);
    return {results[0], options.entropy ? results[1] : Tensor()};
  } else {
    rows = kl_div_in_chunks(student, teacher, reduction.counted, {}, {}, options).first;
  }
  return {reduction.of(rows.divergence), rows.entropy};
}

void check_kl_div_arguments(const Head& student, const Head& teacher, const OptionalTensor& mask) {
  student.check(kKlDivOp);
  check_same_device(kKlDivOp, "teacher_input", teacher.input, student.input);
  teacher.check(kKlDivOp, kTeacherNames);
  const c10::SymIntArrayRef shape = token_shape(student.input);
  TORCH_CHECK_VALUE(token_shape(teacher.input) == shape, kKlDivOp,
                    ": expected teacher_input to have the input's tokens, ", shape,
                    ", but got shape ", teacher.input.sym_sizes());
  TORCH_CHECK_VALUE(teacher.weight.sym_size(0) == student.weight.sym_size(0), kKlDivOp,
                    ": expected teacher_weight to have the ", student.weight.sym_size(0),
                    " classes of linear_weight, but got ", teacher.weight.sym_size(0));
  if (!mask) return;
  TORCH_CHECK_TYPE(at::isIntegralType(mask->scalar_type(), /*includeBool=*/true), kKlDivOp,
                   ": expected a boolean or integer mask, but got ", mask->scalar_type());
  TORCH_CHECK_VALUE(mask->sym_sizes() == shape, kKlDivOp, ": expected a mask of shape ", shape,
                    ", but got ", mask->sym_sizes());
  check_same_device(kKlDivOp, "mask", *mask, student.input);
}

// The loss, then the student's entropy if it is asked for.
std::vector<Tensor> linear_kl_div(const Tensor& input, const Tensor& linear_weight,
                                  const Tensor& teacher_input, const Tensor& teacher_weight,
                                  const OptionalTensor& linear_bias,
                                  const OptionalTensor& teacher_bias, const OptionalTensor& mask,
                                  std::string_view reduction, double temperature, double beta,
                                  std::optional<double> softcap, double logit_scale,
                                  std::optional<double> teacher_softcap, double teacher_logit_scale,
                                  bool return_entropy) {
  TORCH_CHECK_VALUE(beta >= 0 && beta <= 1, kKlDivOp, ": expected beta between 0 and 1, but got ",
                    beta);
  const int64_t code = parse_reduction(kKlDivOp, reduction);
  const KlDivOptions options{LogitTransform::parse(kKlDivOp, "", logit_scale, softcap, temperature),
                             LogitTransform::parse(kKlDivOp, "teacher_", teacher_logit_scale,
                                                   teacher_softcap, temperature),
                             beta, return_entropy};
  Head student{input, linear_weight, or_undefined(linear_bias)};
  Head teacher{teacher_input.detach(), teacher_weight.detach(),
               teacher_bias ? teacher_bias->detach() : Tensor()};
  check_kl_div_arguments(student, teacher, mask);

  student.input = as_rows(input).to(matmul_dtype(input));
  teacher.input = as_rows(teacher.input).to(student.input.scalar_type());
  const Tensor counted =
      mask ? mask->to(at::kBool).flatten()
           : at::ones_symint({student.input.sym_size(0)}, input.options().dtype(at::kBool));
  const auto [loss, entropy] = kl_div_of_rows(student, teacher, {code, counted}, options);
  const c10::SymIntArrayRef shape = token_shape(input);
  std::vector<Tensor> outputs{code == at::Reduction::None ? loss.view_symint(shape) : loss};
  if (return_entropy) outputs.push_back(entropy.view_symint(shape));
  return outputs;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_helper<kl_div_kernel>(
      library, "_linear_kl_div",
      "(Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor teacher_input, "
      "Tensor teacher_weight, Tensor? teacher_bias, Tensor mask, Tensor? grad_result, "
      "Tensor? grad_entropy, bool[3] wanted, float scale, float softcap, float teacher_scale, "
      "float teacher_softcap, float beta, bool entropy) -> "
      "(Tensor, Tensor, Tensor, Tensor, Tensor)");
  define_public<linear_kl_div>(
      library, kKlDivOp,
      "(Tensor input, Tensor linear_weight, Tensor teacher_input, Tensor teacher_weight, "
      "Tensor? linear_bias=None, Tensor? teacher_bias=None, Tensor? mask=None, "
      "str reduction=\"mean\", float temperature=1.0, float beta=0.0, float? softcap=None, "
      "float logit_scale=1.0, float? teacher_softcap=None, float teacher_logit_scale=1.0, "
      "bool return_entropy=False) -> Tensor[]");
}

}  // namespace hotops::ops
