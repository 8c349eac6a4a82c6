#include "ops/nn/dropout.h"

#include <ATen/Parallel.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>

#include <limits>

#include "core/nn/dropout.h"
#include "ops/common/device.h"
#include "ops/common/routing.h"

namespace hotops::ops {
namespace {

constexpr const char* kDropoutOp = "dropout";

void check_probability(double p) {
  TORCH_CHECK_VALUE(p >= 0 && p <= 1, kDropoutOp, ": expected p between 0 and 1, but got ", p);
}

void check_seed(const at::Tensor& seed) {
  TORCH_CHECK(seed.scalar_type() == at::kLong && seed.sym_numel() == 1, kDropoutOp,
              ": expected seed to be one int64, but got ", seed.scalar_type(), " ",
              seed.sym_sizes());
}

at::Tensor dropout_kernel(const at::Tensor& input, double p, const at::Tensor& seed,
                          const OptionalTensor& addend) {
  check_kernel_dtype(kDropoutOp, "input", input.scalar_type());
  check_probability(p);
  check_seed(seed);
  check_same_device(kDropoutOp, "seed", seed, input);
  if (addend)
    check_tensor(kDropoutOp, "addend", *addend, input.sizes(), input.scalar_type(), input);
  const at::Tensor x = packed(input.is_cuda() ? input : input.to(at::kFloat));
  at::Tensor output = empty_on(x, x.sizes(), x.scalar_type());
  if (!x.is_cuda()) {
    nn::dropout_cpu(x.const_data_ptr<float>(), output.mutable_data_ptr<float>(), x.numel(), p,
                    *seed.const_data_ptr<int64_t>(), at::get_num_threads());
    return (addend ? output.add_(*addend) : output).to(input.scalar_type());
  }
  if (x.numel() == 0) return output;
  const at::Tensor other = packed(or_undefined(addend));
  on_gpu(x, [&](auto stream) {
    nn::dropout_cuda(reading(x), reading(other), writing(output), x.numel(), p,
                     seed.const_data_ptr<int64_t>(), stream);
  });
  return output;
}

struct Dropout : torch::autograd::Function<Dropout> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, double p,
                            const at::Tensor& seed) {
    context->save_for_backward({seed});
    context->saved_data["p"] = p;
    return apply_dropout(input, p, seed);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const double p = context->saved_data["p"].toDouble();
    return {seeded_dropout(gradients[0], p, context->get_saved_variables()[0]), {}, {}};
  }
};

at::Tensor dropout(const at::Tensor& input, double p, const OptionalTensor& seed) {
  check_probability(p);
  if (seed) {
    check_seed(*seed);
    return seeded_dropout(input, p, seed->to(input.device()));
  }
  if (!kernels_cover({input})) return p == 0 ? input.clone() : at::dropout(input, p, true);
  return Dropout::apply(input, p, draw_dropout_seed(input));
}

}  // namespace

at::Tensor seeded_dropout(const at::Tensor& input, double p, const at::Tensor& seed) {
  if (kernels_cover({input})) return Dropout::apply(input, p, seed);
  const at::Tensor ones = at::ones_symint(input.sym_sizes(), seed.options().dtype(at::kFloat));
  return input * apply_dropout(ones, p, seed).ne(0) * (p < 1 ? 1 / (1 - p) : 0);
}

at::Tensor draw_dropout_seed(const at::Tensor& input) {
  return at::randint(std::numeric_limits<int64_t>::max(), {1}, input.options().dtype(at::kLong));
}

at::Tensor apply_dropout(const at::Tensor& input, double p, const at::Tensor& seed,
                         const at::Tensor& addend) {
  return call_helper<dropout_kernel>("hotops::_dropout", input, p, seed, if_defined(addend));
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_public<dropout>(library, kDropoutOp,
                         "(Tensor input, float p, Tensor? seed=None) -> Tensor");
  define_helper<dropout_kernel>(
      library, "_dropout", "(Tensor input, float p, Tensor seed, Tensor? addend=None) -> Tensor");
}

}  // namespace hotops::ops
