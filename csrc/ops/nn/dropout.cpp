#include "core/nn/dropout.h"

#include <ATen/Parallel.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>

#include <limits>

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

at::Tensor dropout_kernel(const at::Tensor& input, double p, const at::Tensor& seed) {
  check_kernel_dtype(kDropoutOp, "input", input.scalar_type());
  check_probability(p);
  check_seed(seed);
  check_same_device(kDropoutOp, "seed", seed, input);
  const at::Tensor x = packed(input.is_cuda() ? input : input.to(at::kFloat));
  at::Tensor output = empty_on(x, x.sizes(), x.scalar_type());
  if (!x.is_cuda()) {
    nn::dropout_cpu(x.const_data_ptr<float>(), output.mutable_data_ptr<float>(), x.numel(), p,
                    *seed.const_data_ptr<int64_t>(), at::get_num_threads());
    return output.to(input.scalar_type());
  }
  if (x.numel() == 0) return output;
  on_gpu(x, [&](auto stream) {
    nn::dropout_cuda(reading(x), writing(output), x.numel(), p, seed.const_data_ptr<int64_t>(),
                     stream);
  });
  return output;
}

at::Tensor call_kernel(const at::Tensor& input, double p, const at::Tensor& seed) {
  return call_helper<dropout_kernel>("hotops::_dropout", input, p, seed);
}

at::Tensor seeded_dropout(const at::Tensor& input, double p, const at::Tensor& seed);

struct Dropout : torch::autograd::Function<Dropout> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, double p,
                            const at::Tensor& seed) {
    context->save_for_backward({seed});
    context->saved_data["p"] = p;
    return call_kernel(input, p, seed);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const double p = context->saved_data["p"].toDouble();
    return {seeded_dropout(gradients[0], p, context->get_saved_variables()[0]), {}, {}};
  }
};

at::Tensor seeded_dropout(const at::Tensor& input, double p, const at::Tensor& seed) {
  if (kernels_cover({input})) return Dropout::apply(input, p, seed);
  const at::Tensor ones = at::ones_symint(input.sym_sizes(), seed.options().dtype(at::kFloat));
  return input * call_kernel(ones, p, seed).ne(0) * (p < 1 ? 1 / (1 - p) : 0);
}

at::Tensor dropout(const at::Tensor& input, double p, const OptionalTensor& seed) {
  check_probability(p);
  if (seed) {
    check_seed(*seed);
    return seeded_dropout(input, p, seed->to(input.device()));
  }
  if (!kernels_cover({input})) return p == 0 ? input.clone() : at::dropout(input, p, true);
  // The draw is an op of its own, so that compilers, checkpointing and graphs all see it.
  const at::Tensor drawn =
      at::randint(std::numeric_limits<int64_t>::max(), {1}, input.options().dtype(at::kLong));
  return Dropout::apply(input, p, drawn);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_public<dropout>(library, kDropoutOp,
                         "(Tensor input, float p, Tensor? seed=None) -> Tensor");
  define_helper<dropout_kernel>(library, "_dropout",
                                "(Tensor input, float p, Tensor seed) -> Tensor");
}

}  // namespace hotops::ops
