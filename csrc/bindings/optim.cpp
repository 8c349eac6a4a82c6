// An optimizer's step over hundreds of small tensors takes longer in Python than on the GPU. This
// gathers a group's tensors without making a Python object of any gradient.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <cstdint>
#include <vector>

#include "bindings/bindings.h"
#include "ops/common/routing.h"
#include "ops/optim/adamw.h"

namespace hotops::bindings {
namespace {

// The list arguments of the op `_adamw`: those of a group's parameters that have a gradient.
struct AdamWLists {
  std::vector<at::Tensor> params;
  std::vector<at::Tensor> grads;
  std::vector<at::Tensor> exp_avgs;
  std::vector<at::Tensor> exp_avg_sqs;
  std::vector<at::Tensor> max_exp_avg_sqs;
  std::vector<at::Tensor> steps;
  std::vector<int64_t> seeds;
  bool has_subclasses = false;
};

const at::Tensor& optimizer_tensor(pybind11::handle object) {
  TORCH_CHECK_TYPE(THPVariable_Check(object.ptr()),
                   "AdamW: expected parameters and their state to be tensors, but got a ",
                   Py_TYPE(object.ptr())->tp_name);
  return THPVariable_Unpack(object.ptr());
}

// A parameter's seed is its place in the optimizer. new_state(parameter, amsgrad) fills in a state.
AdamWLists gather_adamw_lists(const pybind11::iterable& params, int64_t first_place,
                              const pybind11::object& states, bool amsgrad,
                              const pybind11::function& new_state) {
  const pybind11::str exp_avg("exp_avg");
  const pybind11::str exp_avg_sq("exp_avg_sq");
  const pybind11::str max_exp_avg_sq("max_exp_avg_sq");
  const pybind11::str step("step");
  AdamWLists lists;
  int64_t place = first_place;
  for (const pybind11::handle object : params) {
    const int64_t seed = place++;
    const at::Tensor& param = optimizer_tensor(object);
    if (!param.grad().defined()) continue;
    TORCH_CHECK(param.grad().layout() == at::kStrided, "AdamW: the parameter of shape ",
                param.sizes(), " has a sparse gradient. Give it to hotops.optim.SparseRowAdam");
    lists.has_subclasses |= !THPVariable_CheckExact(object.ptr());
    lists.params.push_back(param);
    lists.grads.push_back(param.grad());
    lists.seeds.push_back(seed);
    const pybind11::object state = states[object];
    if (pybind11::len(state) == 0) new_state(object, amsgrad);
    lists.exp_avgs.push_back(optimizer_tensor(state[exp_avg]));
    lists.exp_avg_sqs.push_back(optimizer_tensor(state[exp_avg_sq]));
    if (amsgrad) lists.max_exp_avg_sqs.push_back(optimizer_tensor(state[max_exp_avg_sq]));
    lists.steps.push_back(optimizer_tensor(state[step]));
  }
  return lists;
}

at::Tensor norm_of_groups(const std::vector<const AdamWLists*>& groups,
                          const ops::OptionalTensor& grad_scale) {
  std::vector<at::Tensor> grads;
  for (const auto* lists : groups)
    grads.insert(grads.end(), lists->grads.begin(), lists->grads.end());
  return ops::call_helper<ops::gradient_norm_kernel>("hotops::_gradient_norm", grads, grad_scale);
}

void update_group(const AdamWLists& lists, const at::Tensor& norm, double max_norm, double lr,
                  const ops::OptionalTensor& lr_scale, double beta1, double beta2, double eps,
                  double weight_decay, bool maximize, const ops::OptionalTensor& grad_scale,
                  const ops::OptionalTensor& found_inf) {
  ops::call_helper<ops::adamw_kernel>("hotops::_adamw", lists.params, lists.grads, lists.exp_avgs,
                                      lists.exp_avg_sqs, lists.max_exp_avg_sqs, lists.steps,
                                      lists.seeds, norm, max_norm, lr, lr_scale, beta1, beta2, eps,
                                      weight_decay, maximize, grad_scale, found_inf);
  for (const at::Tensor& param : lists.params) {
    if (!param.is_inference()) torch::autograd::impl::bump_version(param);
  }
}

}  // namespace

void bind_optim(pybind11::module_& module) {
  pybind11::class_<AdamWLists>(module, "AdamWLists")
      .def_static("gather", torch::wrap_pybind_function(gather_adamw_lists))
      .def_static("gradient_norm", torch::wrap_pybind_function_no_gil(norm_of_groups))
      .def("update", torch::wrap_pybind_function_no_gil(update_group))
      .def("__len__", [](const AdamWLists& lists) { return lists.params.size(); })
      .def_readonly("params", &AdamWLists::params)
      .def_readwrite("grads", &AdamWLists::grads)
      .def_readonly("exp_avgs", &AdamWLists::exp_avgs)
      .def_readonly("exp_avg_sqs", &AdamWLists::exp_avg_sqs)
      .def_readonly("max_exp_avg_sqs", &AdamWLists::max_exp_avg_sqs)
      .def_readonly("steps", &AdamWLists::steps)
      .def_readonly("seeds", &AdamWLists::seeds)
      .def_readonly("has_subclasses", &AdamWLists::has_subclasses);
}

}  // namespace hotops::bindings
