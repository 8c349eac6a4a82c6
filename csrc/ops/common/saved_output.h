// For an autograd Function that saves one of its outputs.
//
// Until torch has packed the saved tensors, the output and its node own each other. A pack hook may
// throw before that, as an activation checkpoint's does to end its second run, and both would leak.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include <exception>
#include <utility>

namespace hotops::ops {

// Make one around `apply`, and call `watch` in `forward`.
class SavedOutputGuard {
 public:
  SavedOutputGuard() : outer_(std::exchange(innermost(), this)) {}
  SavedOutputGuard(const SavedOutputGuard&) = delete;
  SavedOutputGuard& operator=(const SavedOutputGuard&) = delete;

  ~SavedOutputGuard() {
    innermost() = outer_;
    // An output that has a node keeps it, and so the context, alive.
    if (std::uncaught_exceptions() > exceptions_ && output_.defined() && output_.grad_fn()) {
      context_->save_for_backward({});
    }
  }

  // `output` is a new tensor.
  static void watch(torch::autograd::AutogradContext* context, const at::Tensor& output) {
    innermost()->context_ = context;
    innermost()->output_ = output;
  }

 private:
  static SavedOutputGuard*& innermost() {
    thread_local SavedOutputGuard* guard = nullptr;
    return guard;
  }

  SavedOutputGuard* outer_;
  int exceptions_ = std::uncaught_exceptions();
  torch::autograd::AutogradContext* context_ = nullptr;
  at::Tensor output_;
};

}  // namespace hotops::ops
