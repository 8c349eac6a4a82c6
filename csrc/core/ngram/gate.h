// Engram's gate, for each token and branch. With h and k RMS-normalised and g the gain:
//
//   a = sum(g h k) / sqrt(width),   gate = sigmoid(sign(a) sqrt(max(|a|, kSmallestScore)))
#pragma once

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops::ngram {

inline constexpr float kSmallestScore = 1e-6F;

// d gate / d h = cross g k - hidden h, and d gate / d k = cross g h - key k, for the raw h and k.
struct GateSlopes {
  float cross;
  float hidden;
  float key;
};

struct Gate {
  int64_t tokens;
  int branches;
  int width;
  ConstBuffer hidden;  // [tokens, branches, width], of the key's type or float32
  ConstBuffer key;
  const float* gain;  // [branches, width]
};

struct GateGradients {
  const float* grad_gates;
  const GateSlopes* slopes;
  Buffer grad_hidden;
  Buffer grad_key;
  int partial_count;
  float* partial_grad_gain;  // [partial_count, branches, width], for the caller to sum
};

void gate_forward_cuda(const Gate& gate, float epsilon, float* gates, GateSlopes* slopes,
                       Stream stream);

void gate_backward_cuda(const Gate& gate, const GateGradients& gradients, Stream stream);

}  // namespace hotops::ngram
