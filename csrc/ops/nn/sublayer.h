// Up to half of a transformer layer as one call and one autograd node, which saves the host's time:
//
//   [add and norm]  ->  linear layers  ->  [attention's heads | gated activation and a linear
//   layer]
//
// It serves eager mode alone. A compiler fuses such steps by itself.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "ops/nn/heads.h"
#include "ops/nn/linear_group.h"

namespace hotops::ops {

// Over the last dim. The weight and the bias may be undefined.
struct InputNorm {
  enum class Use : uint8_t {
    kNone,
    kApplied,   // to `input`, or to its sum with `branch`
    kRepeated,  // `input` is the norm of `norm_input`, so the backward pass can make it again
  };

  Use use = Use::kNone;
  at::Tensor weight;
  at::Tensor bias;
  bool subtract_mean = false;
  double eps = 0;
  double weight_offset = 0;

  void fields(auto& archive) { archive(use, weight, bias, subtract_mean, eps, weight_offset); }
};

struct Sublayer {
  InputNorm norm;
  LinearLayers layers;
  // Unless it is 0, the layers make q, k and v, which come back as [batch, heads, length,
  // head_dim].
  int64_t head_dim = 0;
  HeadSteps heads;
  // If there is a layer in `down`, `layers` make its gate and up, apart or joined.
  LinearLayers down;
  std::string activation;

  void fields(auto& archive) { archive(norm, layers, head_dim, heads, down); }
};

// All but `input` may be undefined.
struct SublayerInputs {
  at::Tensor input;
  at::Tensor branch;
  at::Tensor norm_input;
  at::Tensor base_output;  // for a single layer without a weight
};

// The last step's results. After an applied norm they end with what it normalised, for the next
// residual add. Empty if the tensors don't suit the kernels, and then nothing has happened.
std::vector<at::Tensor> run_sublayer(const Sublayer& sublayer, SublayerInputs inputs);

}  // namespace hotops::ops
