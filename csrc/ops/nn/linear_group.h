// Linear layers that share an input, each with or without a LoRA adapter, and their backward pass.
// A layer computes x W^T + bias + scale * (dropout(x) A^T B^T + lora_bias). The adapters' products
// x A^T, side by side, are called `hidden`. The matmuls of W may run in FP8; an adapter's never do.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>

#include <optional>
#include <vector>

#include "ops/nn/copy_matrices.h"
#include "ops/nn/fp8_rows.h"

namespace hotops::ops {

// Any of the tensors may be undefined, but A and B come together.
struct LinearLayer {
  at::Tensor weight;  // without one, the caller supplies the base layer's output
  at::Tensor bias;
  at::Tensor lora_a;
  at::Tensor lora_b;
  at::Tensor lora_bias;
  double scale = 0;
  double dropout = 0;
  bool fp8 = false;

  void fields(auto& archive) {
    archive(weight, bias, lora_a, lora_b, lora_bias, scale, dropout, fp8);
  }
};

using LinearLayers = std::vector<LinearLayer>;

// A parameter outside autograd's graph. As in torch's linear layer, it keeps its values after
// `parameter.data = ...`, and autograd notices a change in place.
inline at::Tensor as_saved_values(const at::Tensor& parameter) {
  return at::GradMode::is_enabled() ? parameter.tensor_data() : parameter;
}

// Whether a group can multiply `inputs` columns of this dtype by the layers.
bool suit_linear_group(const LinearLayers& layers, int64_t inputs, at::ScalarType type,
                       at::Device device);

// Whether the gradients of the tensors that are defined in `trained` need the layers' input: as it
// is, and quantised.
bool gradients_read_input(const LinearLayers& trained, bool has_hidden);
bool gradients_read_fp8_input(const LinearLayers& trained);

// All but the constructor and `composed` run below autograd, on matrices with a row for each token.
class LinearGroup {
 public:
  using Tensors = std::vector<at::Tensor>;

  LinearGroup() = default;
  // The operands are ready once `copies` has run. Unless `copies_weights`, weights of another dtype
  // come from autocast's cache.
  LinearGroup(const LinearLayers& layers, at::ScalarType type, MatrixCopies& copies,
              bool copies_weights);

  [[nodiscard]] bool has_fp8() const;
  [[nodiscard]] bool has_only_fp8_weights() const;
  // Whether every matmul runs in FP8, so that the input is needed only quantised.
  [[nodiscard]] bool is_all_fp8() const { return !lora_a_.defined() && has_only_fp8_weights(); }
  // Undefined without FP8 layers.
  [[nodiscard]] Fp8Matrix quantized(const at::Tensor& x) const;
  // Undefined without adapters.
  [[nodiscard]] at::Tensor hidden(const at::Tensor& x) const;
  void forward_into(const Tensors& outputs, const at::Tensor& x, const Fp8Matrix& x8,
                    const at::Tensor& hidden, const at::Tensor& base_output) const;

  // The operands of matmuls that give whole results: left @ rights[i] + biases[i].
  struct Matmuls {
    at::Tensor left;
    Tensors rights;
    Tensors biases;
  };
  // For a caller that adds an epilogue. Empty if a result takes more matmuls, or one in FP8.
  [[nodiscard]] std::optional<Matmuls> forward_matmuls(const at::Tensor& x,
                                                       const at::Tensor& hidden) const;

  // The same results from ops that autograd can differentiate, leaving out a base output.
  [[nodiscard]] Tensors composed(const LinearLayers& layers, const at::Tensor& x) const;

  // The copy that a backward pass needs. Weights serve only the input's gradient.
  [[nodiscard]] LinearGroup for_backward(bool needs_input_gradient) const;

  // What the input's and the parameters' gradients both start from.
  struct Gradients {
    // Undefined for an output that was not used. Empty if `fp8` has them all and no bias needs one.
    Tensors outputs;
    at::Tensor hidden;
    Fp8Matrix fp8;  // of the FP8 layers' outputs that were used, side by side

    [[nodiscard]] bool has(size_t layer) const {
      return outputs.empty() || outputs[layer].defined();
    }
  };

  // It quantises the gradients, unless `fp8` has them already.
  [[nodiscard]] Gradients gradients(Tensors grad_outputs, Fp8Matrix fp8 = {}) const;
  [[nodiscard]] at::Tensor input_gradient(const Gradients& gradients, at::ScalarType type) const;
  [[nodiscard]] std::optional<Matmuls> input_gradient_matmul(const Gradients& gradients) const;
  // Replaces each parameter that is defined in `trained` by its gradient.
  void parameter_gradients(LinearLayers& trained, const Gradients& gradients, const at::Tensor& x,
                           const Fp8Matrix& x8, const at::Tensor& hidden) const;

  void fields(auto& archive) { archive(layers_, lora_a_); }

 private:
  // A layer's tensors in the matmuls' dtype. An FP8 layer's weight is quantised from its own.
  struct Operands {
    at::Tensor weight;
    at::Tensor bias;     // the adapter's included
    at::Tensor lora_b;   // times the scale, and with zeros up to an aligned rank
    at::Tensor seed;     // of its dropout
    at::Tensor receipt;  // for its FP8 weight
    int64_t first = 0;   // its first column of `hidden`
    double dropout = 0;
    int64_t fp8_outputs = 0;  // its width if it runs in FP8

    [[nodiscard]] bool is_fp8() const { return fp8_outputs != 0; }
    [[nodiscard]] at::Tensor share_of(const at::Tensor& joined, int64_t dim) const {
      return joined.narrow(dim, first, lora_b.size(1));
    }
    [[nodiscard]] at::Tensor dropped(const at::Tensor& x) const;

    void fields(auto& archive) {
      archive(weight, lora_b, seed, receipt, first, dropout, fp8_outputs);
    }
  };

  [[nodiscard]] bool has_dropout() const;
  // The adapted layers' matmuls, with the adapters' columns appended, if that pays.
  [[nodiscard]] std::optional<Matmuls> extended(const at::Tensor& x,
                                                const at::Tensor& hidden) const;
  [[nodiscard]] at::Tensor hidden_gradient(const Tensors& grad_outputs) const;
  // Adds to `sum`, which may be undefined.
  [[nodiscard]] at::Tensor adapters_input_gradient(const at::Tensor& grad_hidden,
                                                   at::Tensor sum) const;
  void fp8_weight_gradients(LinearLayers& trained, const Gradients& gradients,
                            const Fp8Matrix& x8) const;

  std::vector<Operands> layers_;
  at::Tensor lora_a_;  // the adapters' A, one below the other
};

}  // namespace hotops::ops
