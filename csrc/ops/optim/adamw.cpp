#include "ops/optim/adamw.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/hypot.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "core/common/parallel_for.h"
#include "core/optim/adamw.h"
#include "core/optim/gradient_norm.h"
#include "ops/common/device.h"
#include "ops/common/routing.h"
#include "ops/optim/tensor_lists.h"

namespace hotops::ops {
namespace {

using at::Tensor;

constexpr const char* kAdamWOp = "AdamW";
constexpr int64_t kCpuChunk = optim::kSquaresChunk;

// Calls body(entry's index, begin, end, chunk's index) for each chunk of each entry, on all
// threads.
template <class Entry, class Body>
void for_each_cpu_chunk(const std::vector<Entry>& entries, const Body& body) {
  std::vector<std::pair<size_t, int64_t>> chunks;
  for (size_t i = 0; i < entries.size(); ++i) {
    for (int64_t begin = 0; begin < entries[i].count; begin += kCpuChunk) {
      chunks.emplace_back(i, begin);
    }
  }
  constexpr int64_t kChunksPerTask = 4;
  parallel_for(std::ssize(chunks), kChunksPerTask, at::get_num_threads(),
               [&](int64_t first, int64_t last) {
                 for (int64_t chunk = first; chunk < last; ++chunk) {
                   const auto [i, begin] = chunks[chunk];
                   body(i, begin, std::min(begin + kCpuChunk, entries[i].count), chunk);
                 }
               });
}

double norm_on_cpu(const LaunchList<optim::Gradient>& list, int64_t chunks, const float* scale) {
  std::vector<double> sums(chunks);
  optim::dispatch_precision<at::Half, at::BFloat16>(list.precision, [&]<optim::Precision, class T> {
    for_each_cpu_chunk(list.entries, [&](size_t index, int64_t begin, int64_t end, int64_t chunk) {
      const auto* values = static_cast<const T*>(list.entries[index].values);
      const auto square = [](T value) { return double{value} * double{value}; };
      sums[chunk] = std::transform_reduce(values + begin, values + end, 0., std::plus(), square);
    });
  });
  const double divisor = scale == nullptr ? 1.F : *scale;
  return optim::norm_from(std::accumulate(sums.begin(), sums.end(), 0.) / (divisor * divisor));
}

Tensor norm_of_list(const LaunchList<optim::Gradient>& list, const OptionalTensor& grad_scale) {
  const Tensor scale = scalar_beside(kAdamWOp, "grad_scale", grad_scale, at::kFloat, list.first);
  int64_t chunks = 0;
  for (const auto& entry : list.entries) chunks += ceil_div(entry.count, optim::kSquaresChunk);
  Tensor norm = empty_on(list.first, {}, at::kDouble);
  auto* result = norm.mutable_data_ptr<double>();
  if (list.first.is_cpu()) {
    *result = norm_on_cpu(list, chunks, floats_of(scale));
    return norm;
  }
  const Tensor workspace = empty_on(list.first, {chunks}, at::kDouble);
  auto* sums = workspace.mutable_data_ptr<double>();
  on_gpu(list.first, [&](auto stream) {
    optim::chunk_squares_cuda(list.entries, list.precision, floats_of(scale), sums, stream);
    optim::root_of_sum_cuda(sums, chunks, result, stream);
  });
  return norm;
}

// The kernels walk a parameter, its gradient and its moments in the order of their memory. A tensor
// whose order differs from the parameter's is copied, and so is a parameter with gaps.
class SameOrder {
 public:
  // Call this first for each parameter.
  void* parameter(const Tensor& param) {
    model_ = param;
    if (!param.is_non_overlapping_and_dense()) {
      at::assert_no_internal_overlap(param);
      model_ = at::empty_like(param).copy_(param);
      written_.emplace_back(param, model_);
    }
    return model_.mutable_data_ptr();
  }

  const void* gradient(const Tensor& grad) {
    check_tensor(kAdamWOp, "a gradient", grad, model_.sizes(), grad.scalar_type(), model_);
    if (grad.dtype() == model_.dtype() && matches(grad)) return grad.const_data_ptr();
    return read_.emplace_back(at::empty_like(model_).copy_(grad)).const_data_ptr();
  }

  void* moment(const char* name, const Tensor& tensor) {
    const auto type = model_.scalar_type() == at::kHalf ? at::kFloat : model_.scalar_type();
    check_tensor(kAdamWOp, name, tensor, model_.sizes(), type, model_);
    if (matches(tensor)) return tensor.mutable_data_ptr();
    at::assert_no_internal_overlap(tensor);
    const Tensor copy = at::empty_like(model_, type).copy_(tensor);
    return written_.emplace_back(tensor, copy).second.mutable_data_ptr();
  }

  void copy_back() const {
    for (const auto& [original, copy] : written_) original.copy_(copy);
  }

 private:
  bool matches(const Tensor& tensor) const {
    return (tensor.is_contiguous() && model_.is_contiguous()) ||
           tensor.strides() == model_.strides();
  }

  Tensor model_;
  std::vector<Tensor> read_;
  std::vector<std::pair<Tensor, Tensor>> written_;
};

void adamw_on_cpu(const LaunchList<optim::AdamWTensor>& list, const optim::AdamWOptions& options) {
  const auto update = [&]<optim::Precision kPrecision, class T> {
    std::vector<optim::AdamWStep<kPrecision, T>> steps;
    steps.reserve(list.entries.size());
    for (const auto& entry : list.entries) steps.emplace_back(options, entry);
    for_each_cpu_chunk(list.entries, [&](size_t i, int64_t begin, int64_t end, int64_t /*chunk*/) {
      if (!steps[i].is_skipped()) optim::adamw_cpu(list.entries[i], steps[i], begin, end);
    });
  };
  optim::dispatch_precision<at::Half, at::BFloat16>(list.precision, update);
}

}  // namespace

Tensor gradient_norm_kernel(at::TensorList grads, const OptionalTensor& grad_scale) {
  TORCH_CHECK(!grads.empty(), kAdamWOp, ": expected at least one gradient");
  std::vector<LaunchList<optim::Gradient>> lists;
  std::vector<Tensor> copies;
  for (const Tensor& grad : grads) {
    const Tensor& dense =
        grad.is_non_overlapping_and_dense() ? grad : copies.emplace_back(grad.contiguous());
    add_to_lists(kAdamWOp, lists, dense, {dense.const_data_ptr(), real_count(dense)});
  }
  Tensor norm;
  for (const auto& list : lists) {
    const Tensor part = norm_of_list(list, grad_scale);
    norm = norm.defined()
               ? at::hypot(norm, scalar_beside(kAdamWOp, "norm", part, at::kDouble, norm))
               : part;
  }
  return norm;
}

void adamw_kernel(at::TensorList params, at::TensorList grads, at::TensorList exp_avgs,
                  at::TensorList exp_avg_sqs, at::TensorList max_exp_avg_sqs, at::TensorList steps,
                  at::IntArrayRef seeds, const Tensor& norm, double max_norm, double lr,
                  const OptionalTensor& lr_scale, double beta1, double beta2, double eps,
                  double weight_decay, bool maximize, const OptionalTensor& grad_scale,
                  const OptionalTensor& found_inf) {
  const bool amsgrad = !max_exp_avg_sqs.empty();
  for (const size_t size : {grads.size(), exp_avgs.size(), exp_avg_sqs.size(), steps.size(),
                            seeds.size(), amsgrad ? max_exp_avg_sqs.size() : params.size()}) {
    TORCH_CHECK(size == params.size(), kAdamWOp, ": expected lists of ", params.size(),
                ", as there are parameters, but got one of ", size);
  }
  SameOrder order;
  std::vector<LaunchList<optim::AdamWTensor>> lists;
  for (size_t i = 0; i < params.size(); ++i) {
    check_tensor(kAdamWOp, "step", steps[i], {}, at::kFloat, params[i]);
    add_to_lists(kAdamWOp, lists, params[i],
                 {.values = order.parameter(params[i]),
                  .gradients = order.gradient(grads[i]),
                  .first_moments = order.moment("exp_avg", exp_avgs[i]),
                  .second_moments = order.moment("exp_avg_sq", exp_avg_sqs[i]),
                  .max_second_moments =
                      amsgrad ? order.moment("max_exp_avg_sq", max_exp_avg_sqs[i]) : nullptr,
                  .step = steps[i].mutable_data_ptr<float>(),
                  .count = real_count(params[i]),
                  .seed = static_cast<uint64_t>(seeds[i])});
  }
  for (const auto& list : lists) {
    const Tensor own_norm = scalar_beside(kAdamWOp, "norm", norm, at::kDouble, list.first);
    const Tensor rate = scalar_beside(kAdamWOp, "lr", lr_scale, at::kFloat, list.first);
    const Tensor scale = scalar_beside(kAdamWOp, "grad_scale", grad_scale, at::kFloat, list.first);
    const Tensor found = scalar_beside(kAdamWOp, "found_inf", found_inf, at::kFloat, list.first);
    const optim::AdamWOptions options{.learning_rate = lr,
                                      .beta1 = beta1,
                                      .beta2 = beta2,
                                      .epsilon = eps,
                                      .weight_decay = weight_decay,
                                      .max_norm = max_norm,
                                      .maximize = maximize,
                                      .norm = own_norm.const_data_ptr<double>(),
                                      .rate_scale = floats_of(rate),
                                      .gradient_scale = floats_of(scale),
                                      .found_infinity = floats_of(found)};
    if (list.first.is_cpu()) {
      adamw_on_cpu(list, options);
      continue;
    }
    Workspace workspace(list.first);
    on_gpu(list.first, [&](auto stream) {
      optim::adamw_cuda(list.entries, list.precision, options, workspace.allocator(), stream);
    });
  }
  order.copy_back();
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  define_helper<gradient_norm_kernel>(library, "_gradient_norm",
                                      "(Tensor[] grads, Tensor? grad_scale) -> Tensor");
  define_helper<adamw_kernel>(
      library, "_adamw",
      "(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs, "
      "Tensor(d!)[] max_exp_avg_sqs, Tensor(e!)[] steps, int[] seeds, Tensor norm, float max_norm, "
      "float lr, Tensor? lr_scale, float beta1, float beta2, float eps, float weight_decay, "
      "bool maximize, Tensor? grad_scale, Tensor? found_inf) -> ()");
}

}  // namespace hotops::ops
