// The arithmetic of a sublayer, forward and backward, and what it keeps between the two.
#pragma once

#include "ops/nn/sublayer.h"

namespace hotops::ops {

class SublayerPass {
 public:
  using Tensors = std::vector<at::Tensor>;

  struct Recording {
    bool has_backward;
    bool has_saved_tensor_hooks;
  };

  SublayerPass() = default;
  SublayerPass(const Sublayer& sublayer, const SublayerInputs& inputs, at::ScalarType type,
               Recording recording);

  // Allocates the results, and does the work up to the last linear layers. It leaves a gated
  // activation to `finish` too, unless that is a matmul's epilogue, or the backward pass needs what
  // it quantises.
  Tensors start(const SublayerInputs& inputs);
  void finish();

  // The copy that the backward pass needs. If it is taken before `finish`, that pass does more.
  // `trained` is the sublayer with only the parameters that will get a gradient.
  [[nodiscard]] SublayerPass for_backward(const Sublayer& trained, bool needs_input_gradient) const;

  // Of the results' gradients, some of which may be undefined: whether any but the residual
  // stream's is defined, and if so, all but that one with zeros in place of the undefined.
  [[nodiscard]] bool uses_any_of(const Tensors& gradients) const;
  [[nodiscard]] Tensors with_zeros(Tensors gradients) const;

  // Replaces the parameters in `trained` by their gradients, and returns those of the inputs.
  SublayerInputs backward(Tensors gradients, Sublayer& trained, bool needs_input_gradient);

  // For a backward pass that is itself differentiated: what the steps start from, and the steps as
  // ops that autograd can differentiate. They leave out a base output and the residual stream.
  [[nodiscard]] at::Tensor composed_input(const Sublayer& sublayer, const at::Tensor& neighbour,
                                          bool trains_input) const;
  [[nodiscard]] Tensors composed(const Sublayer& sublayer, const at::Tensor& input) const;

  void fields(auto& archive) {
    archive(type_, shape_, widths_, branch_type_, norm_, repeated_weight_, stream_, moments_, x_,
            group_, hidden_, projected_, head_dim_, heads_, gates_, down_, down_hidden_, x8_,
            gate_up8_);
  }

  std::string activation;

 private:
  [[nodiscard]] at::Tensor as_result(const at::Tensor& rows) const;
  [[nodiscard]] at::Tensor as_heads(const at::Tensor& rows) const;
  [[nodiscard]] at::Tensor normed_rows() const;
  [[nodiscard]] Tensors empty_outputs(const std::vector<int64_t>& widths,
                                      at::ScalarType type) const;
  void apply_norm(const SublayerInputs& inputs);
  LinearGroup::Gradients gated_gradients(const at::Tensor& gradient, Sublayer& trained);
  Tensors head_gradients(const Tensors& gradients, Sublayer& trained) const;

  at::ScalarType type_ = at::kFloat;  // of the matmuls
  std::vector<int64_t> shape_;        // the input's
  std::vector<int64_t> widths_;       // of the layers' outputs
  at::ScalarType branch_type_ = at::kFloat;
  InputNorm norm_;
  at::Tensor repeated_weight_;
  at::Tensor stream_;  // the norm's input
  at::Tensor moments_;
  at::Tensor x_;  // the layers' input
  LinearGroup group_;
  at::Tensor hidden_;
  Tensors projected_;  // the layers' outputs
  int64_t head_dim_ = 0;
  HeadSteps heads_;
  bool gates_ = false;
  LinearGroup down_;
  at::Tensor down_hidden_;
  // With FP8 layers, these may be kept in place of `x_` and `projected_`.
  Fp8Matrix x8_;
  Fp8Matrix gate_up8_;

  // Only the forward pass has these.
  std::vector<int64_t> down_widths_;
  bool has_backward_ = false;
  bool repeats_norm_ = false;
  bool gates_in_fp8_ = false;
  at::Tensor rows_;
  at::Tensor base_output_;
  at::Tensor product_;
  Fp8Matrix product8_;
  Tensors unfinished_;
};

}  // namespace hotops::ops
