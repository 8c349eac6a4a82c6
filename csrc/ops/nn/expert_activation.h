// What an expert computes between its two matmuls. In full, with g = min(gate, limit):
//
//   function(alpha * g) / alpha * (clamp(up, -limit, limit) + up_offset)
#pragma once

#include <string_view>

#include "ops/common/buffers.h"

namespace hotops::ops {

struct ExpertActivation {
  std::string_view function;  // activation.h lists them.
  bool gated;                 // Otherwise it is function(hidden), and takes no other option.
  bool interleaved;           // Gate and up are the even and odd columns, not the halves.
  std::optional<double> limit;
  double alpha;
  double up_offset;

  void check() const;

  // Made of ATen's ops, so it takes any dtype and can be differentiated.
  [[nodiscard]] at::Tensor aten_forward(const at::Tensor& hidden) const;

  [[nodiscard]] at::Tensor forward(const at::Tensor& hidden) const;

  // The gradient of `hidden`, and with `recompute` the forward pass's output.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> backward(const at::Tensor& grad_output,
                                                           const at::Tensor& hidden,
                                                           bool recompute) const;
};

}  // namespace hotops::ops
