// The matmuls on both sides of an activation, with the activation in the GEMM's epilogue. It reads
// the matmul's result rounded to 16 bits, as a kernel of its own would. With g = min(gate, limit):
//
//   product = activation(alpha * g) / alpha * (clamp(up, -limit, limit) + up_offset)
#pragma once

#include <limits>

#include "core/gemm/gemm.h"
#include "core/nn/activation.h"

namespace hotops::nn {

enum class Gating : uint8_t {
  kSeparate,     // gate and up are two matrices
  kInterleaved,  // they are the even and odd columns of `gate`
  kNone,         // product = activation(gate)
};

struct GatedForm {
  Activation activation;
  Gating gating;
  float limit = std::numeric_limits<float>::infinity();
  float alpha = 1;
  float up_offset = 0;
};

// `up` is present only with Gating::kSeparate.
template <class Void>
struct GateAndUp {
  StridedRows<Void> gate;
  StridedRows<Void> up;
};

struct GatedMatmul {
  GatedForm form;
  GateAndUp<const void> biases;  // a row for each group; each may be absent
  GateAndUp<void> hidden;        // the matmul's result; may be absent
  StridedRows<void> product;
};

// With Gating::kSeparate, the problem's `second_b` gives up. Its layout isn't kTN.
void gated_matmul_cuda(const gemm::Problem& problem, const GatedMatmul& args, Stream stream);

struct GatedMatmulBackward {
  GatedForm form;
  GateAndUp<const void> hidden;
  GateAndUp<void> grad_hidden;  // may be absent
  StridedRows<void> product;    // written again, unless it is absent

  // If these are present, row i's product had the factor scales[scale_indices[i]], and it is
  // written with that. That factor's gradient is the sum of its row of `grad_scales`, which may be
  // absent. That row has ceil(n / kGatedTileColumns) values.
  const int32_t* scale_indices = nullptr;
  const float* scales = nullptr;
  float* grad_scales = nullptr;
};

inline constexpr int kGatedTileColumns = 192;

// The problem's result is the product's gradient, which is never stored.
void gated_matmul_backward_cuda(const gemm::Problem& problem, const GatedMatmulBackward& args,
                                Stream stream);

}  // namespace hotops::nn
