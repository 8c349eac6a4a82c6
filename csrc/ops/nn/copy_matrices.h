// Casts, scales, pads and joins vectors and matrices, all in one launch.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace hotops::ops {

// Autograd doesn't see these copies. No target may be read before `run`.
class MatrixCopies {
 public:
  // The source goes in the target's top left corner, and the rest of the target is zeroed.
  void add(const at::Tensor& target, const at::Tensor& source, double scale = 1);

  // A transposed matrix stays transposed, and an undefined tensor undefined.
  at::Tensor copy_of(const at::Tensor& source, at::ScalarType type);

  void run();

 private:
  std::vector<at::Tensor> targets_;
  std::vector<at::Tensor> sources_;
  std::vector<double> scales_;
};

}  // namespace hotops::ops
