// Which calls a sublayer can take, and its autograd node.
#include "ops/nn/sublayer.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/cat.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <string>

#include "ops/common/archive.h"
#include "ops/common/matmul.h"
#include "ops/common/routing.h"
#include "ops/common/saved_output.h"
#include "ops/common/without_autocast.h"
#include "ops/nn/norm_impl.h"
#include "ops/nn/sublayer_pass.h"

namespace hotops::ops {
namespace {

using at::Tensor;
using Slots = c10::SmallVector<Tensor*, 32>;

constexpr size_t kInputSlots = 3;

// Each tensor that may have a gradient, in a fixed order. The same slots of other structs hold the
// gradients.
Slots slots_of(Sublayer& sublayer, SublayerInputs& inputs) {
  Slots slots{&inputs.input, &inputs.branch, &inputs.base_output};
  if (sublayer.norm.use == InputNorm::Use::kApplied) {
    slots.append({&sublayer.norm.weight, &sublayer.norm.bias});
  }
  slots.append({&sublayer.heads.q_weight, &sublayer.heads.k_weight});
  for (LinearLayers* layers : {&sublayer.layers, &sublayer.down}) {
    for (LinearLayer& each : *layers) {
      slots.append({&each.weight, &each.bias, &each.lora_a, &each.lora_b, &each.lora_bias});
    }
  }
  return slots;
}

// Whether the backward pass has to go past the first linear layers.
bool reaches_input(const Sublayer& trained, bool trains_input) {
  const InputNorm& norm = trained.norm;
  return trains_input ||
         (norm.use == InputNorm::Use::kApplied && (norm.weight.defined() || norm.bias.defined()));
}

// The parameters themselves. They tell their gradients' dtypes and strides, and only a backward
// pass that is differentiated reads their values. As saved tensors, any change to them would be an
// error.
struct Originals {
  Sublayer sublayer;
  std::vector<int64_t> slots;  // of the node's inputs

  void fields(auto& archive) { archive(sublayer, slots); }

  [[nodiscard]] static int64_t version_of(const variable_list& tensors) {
    int64_t sum = 0;
    for (const Tensor& tensor : tensors) sum += tensor.is_inference() ? 0 : tensor._version();
    return sum;
  }
};

// All the work is done outside the node's forward pass, which is only given it.
struct SublayerWork {
  Originals originals;
  SublayerPass pass;
  variable_list results;
};

// Takes the gradients through ATen's ops, so that they can be differentiated or batched.
void composed_backward(const SublayerPass& pass, const variable_list& gradients, Sublayer& sublayer,
                       SublayerInputs& inputs, bool trains_input) {
  const bool applies_norm = sublayer.norm.use == InputNorm::Use::kApplied;
  const Slots slots = slots_of(sublayer, inputs);
  variable_list values;
  {
    const at::AutoGradMode with_gradients(true);
    inputs.input = pass.composed_input(sublayer, gradients[0], trains_input);
  }
  for (const Tensor* slot : slots) values.push_back(*slot);
  const auto joined = [&](variable_list tensors) {
    tensors.resize(gradients.size() - (applies_norm ? 1 : 0));
    for (Tensor& tensor : tensors) tensor = tensor.reshape({-1});
    return at::cat(tensors);
  };
  const variable_list found = gradients_through_aten(
      [&](const variable_list& aliases) {
        for (size_t i = 0; i < slots.size(); ++i) *slots[i] = aliases[i];
        return joined(pass.composed(sublayer, inputs.input)).to(gradients[0].scalar_type());
      },
      values, joined(gradients));
  for (size_t i = 0; i < slots.size(); ++i) *slots[i] = found[i];
  if (applies_norm && inputs.input.defined() && gradients.back().defined()) {
    inputs.input = inputs.input + gradients.back();
  }
  inputs.branch = inputs.input;
  inputs.base_output = gradients[0];
}

struct SublayerNode : torch::autograd::Function<SublayerNode> {
  static variable_list forward(AutogradContext* context, at::TensorList /*trained*/,
                               SublayerWork* work) {
    Archive originals;
    originals(work->originals);
    context->saved_data["version"] = Originals::version_of(originals.tensors);
    // Compiled autograd doesn't look for tensors inside a list.
    for (size_t i = 0; i < originals.tensors.size(); ++i) {
      context->saved_data[std::to_string(i)] = originals.tensors[i];
    }
    context->saved_data["layout"] = originals.numbers;
    Archive pass;
    pass(work->pass);
    context->save_for_backward(pass.tensors);
    SavedOutputGuard::watch(context, work->results[0]);
    context->saved_data["pass"] = pass.numbers;
    context->saved_data["activation"] = work->pass.activation;
    context->set_materialize_grads(false);
    return work->results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& given) {
    const WithoutAutocast guard;
    auto& data = context->saved_data;
    SublayerPass pass;
    Archive(context->get_saved_variables(), data["pass"].toDoubleVector())(pass);
    pass.activation = data["activation"].toStringRef();
    Originals originals;
    variable_list parameters;
    for (auto at = data.find("0"); at != data.end();
         at = data.find(std::to_string(parameters.size()))) {
      parameters.push_back(at->second.toTensor());
    }
    Archive(parameters, data["layout"].toDoubleVector())(originals);
    Sublayer& sublayer = originals.sublayer;
    SublayerInputs inputs;
    const Slots slots = slots_of(sublayer, inputs);
    std::vector<bool> is_wanted(slots.size());
    for (size_t i = 0; i < originals.slots.size(); ++i) {
      is_wanted[originals.slots[i]] = context->needs_input_grad(i);
    }

    const bool in_aten = std::ranges::any_of(given, [](const Tensor& gradient) {
      return gradient.defined() && needs_aten_backward(gradient);
    });
    if (!pass.uses_any_of(given)) {
      for (Tensor* slot : slots) slot->reset();
      if (sublayer.norm.use == InputNorm::Use::kApplied)
        inputs.branch = inputs.input = given.back();
    } else if (in_aten) {
      TORCH_CHECK(Originals::version_of(parameters) == data["version"].toInt(),
                  "hotops: a weight that a second derivative needs has been modified by an inplace "
                  "operation since the forward pass");
      composed_backward(pass, pass.with_zeros(given), sublayer, inputs, originals.slots[0] == 0);
    } else {
      for (size_t i = kInputSlots; i < slots.size(); ++i) {
        if (!is_wanted[i]) slots[i]->reset();
      }
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      inputs =
          pass.backward(given, sublayer, reaches_input(sublayer, is_wanted[0] || is_wanted[1]));
    }
    variable_list results;
    for (const int64_t slot : originals.slots) results.push_back(*slots[slot]);
    results.emplace_back();
    return results;
  }
};

bool is_vector_of(const Tensor& parameter, int64_t size, const Tensor& input) {
  return !parameter.defined() ||
         (kernels_cover({parameter}) && parameter.dim() == 1 && parameter.size(0) == size &&
          parameter.device() == input.device());
}

bool suits_norm(const InputNorm& norm, const SublayerInputs& inputs, at::ScalarType type) {
  const Tensor& input = inputs.input;
  const auto is_like_input = [&](const Tensor& other) {
    return other.sizes() == input.sizes() && other.device() == input.device();
  };
  if (norm.use == InputNorm::Use::kNone) return !inputs.branch.defined();
  const Tensor& stream = norm.use == InputNorm::Use::kApplied ? input : inputs.norm_input;
  const Tensor& branch = inputs.branch;
  if (norm.use == InputNorm::Use::kRepeated && (norm.subtract_mean || norm.bias.defined()))
    return false;
  return stream.defined() && is_like_input(stream) && is_norm_pair(stream.scalar_type(), type) &&
         is_vector_of(norm.weight, input.size(-1), input) &&
         is_vector_of(norm.bias, input.size(-1), input) &&
         (!branch.defined() ||
          (is_like_input(branch) &&
           (branch.scalar_type() == input.scalar_type() || input.scalar_type() == at::kFloat)));
}

bool suits_heads(const Sublayer& sublayer, const Tensor& input) {
  const int64_t dim = sublayer.head_dim;
  const auto& [q_weight, k_weight, eps, offset, cos, sin, interleaved] = sublayer.heads;
  const auto has_whole_heads = [&](const LinearLayer& layer) {
    return layer.weight.size(0) % dim == 0;
  };
  if (dim < 0 || input.dim() != 3 || sublayer.layers.size() != 3 || !sublayer.down.empty() ||
      !std::ranges::all_of(sublayer.layers, has_whole_heads) ||
      q_weight.defined() != k_weight.defined() || !is_vector_of(q_weight, dim, input) ||
      !is_vector_of(k_weight, dim, input) || cos.defined() != sin.defined()) {
    return false;
  }
  return !cos.defined() ||
         (kernels_cover({cos, sin}) && !needs_gradient({cos, sin}) && cos.dim() == 3 &&
          (cos.size(0) == 1 || cos.size(0) == input.size(0)) && cos.size(1) == input.size(1) &&
          cos.size(2) <= dim && cos.size(2) % 2 == 0 && cos.sizes() == sin.sizes() &&
          cos.scalar_type() == sin.scalar_type() && cos.device() == input.device() &&
          sin.device() == input.device());
}

bool suits_gating(const Sublayer& sublayer, at::ScalarType type, at::Device device) {
  const LinearLayers& layers = sublayer.layers;
  const int64_t width = layers[0].weight.size(0);
  const bool has_two_parts =
      layers.size() == 1 ? width % 2 == 0 : layers.size() == 2 && layers[1].weight.size(0) == width;
  return has_two_parts && sublayer.down.size() == 1 && sublayer.down[0].weight.defined() &&
         suit_linear_group(sublayer.down, layers.size() == 1 ? width / 2 : width, type, device);
}

bool suits_base_output(const Sublayer& sublayer, const SublayerInputs& inputs,
                       at::ScalarType type) {
  const Tensor& base = inputs.base_output;
  const LinearLayer& layer = sublayer.layers[0];
  if (sublayer.layers.size() != 1 || layer.weight.defined() || layer.bias.defined() ||
      sublayer.head_dim != 0 || !sublayer.down.empty()) {
    return false;
  }
  at::DimVector shape(inputs.input.sizes());
  shape.back() = layer.lora_b.size(0);
  return base.sizes() == at::IntArrayRef(shape) && base.device() == inputs.input.device() &&
         (base.scalar_type() == type || base.scalar_type() == at::kFloat);
}

bool suits_sublayer(const Sublayer& sublayer, const SublayerInputs& inputs) {
  const Tensor& input = inputs.input;
  if (!kernels_cover({input, inputs.branch, inputs.norm_input, inputs.base_output}) ||
      input.dim() == 0 || input.numel() == 0 || sublayer.layers.empty()) {
    return false;
  }
  const at::ScalarType type = matmul_dtype(input);
  if (!suit_linear_group(sublayer.layers, input.size(-1), type, input.device()) ||
      !suits_norm(sublayer.norm, inputs, type)) {
    return false;
  }
  if (inputs.base_output.defined()) return suits_base_output(sublayer, inputs, type);
  return std::ranges::all_of(sublayer.layers,
                             [](const LinearLayer& layer) { return layer.weight.defined(); }) &&
         (sublayer.head_dim == 0 || suits_heads(sublayer, input)) &&
         (sublayer.down.empty() || suits_gating(sublayer, type, input.device()));
}

}  // namespace

variable_list run_sublayer(const Sublayer& sublayer, SublayerInputs inputs) {
  if (!suits_sublayer(sublayer, inputs)) return {};
  RECORD_FUNCTION("hotops::sublayer", c10::ArrayRef<const c10::IValue>());
  const at::ScalarType type = matmul_dtype(inputs.input);
  if (sublayer.norm.use != InputNorm::Use::kApplied) inputs.input = as_matmul_operand(inputs.input);

  SublayerWork work{{sublayer, {}}, {}, {}};
  Sublayer trained = sublayer;
  SublayerInputs trained_inputs = inputs;
  variable_list edges;
  const Slots slots = slots_of(trained, trained_inputs);
  for (size_t i = 0; i < slots.size(); ++i) {
    if (!needs_gradient({*slots[i]})) slots[i]->reset();
    if (!slots[i]->defined()) continue;
    edges.push_back(*slots[i]);
    work.originals.slots.push_back(static_cast<int64_t>(i));
  }
  const bool has_hooks = !edges.empty() && at::SavedTensorDefaultHooks::get_hooks().has_value();
  SublayerPass pass(sublayer, inputs, type, {!edges.empty(), has_hooks});
  const auto below_autograd = [](const auto& step) {
    const WithoutAutocast guard;
    const at::AutoDispatchBelowADInplaceOrView below;
    step();
  };
  // An activation checkpoint's second run stops as soon as it has saved all its tensors. So with
  // such hooks, the node saves them before the last matmul, whose result nobody would read.
  below_autograd([&] {
    work.results = pass.start(inputs);
    if (!has_hooks) pass.finish();
  });
  if (edges.empty()) return work.results;

  const bool trains_input = trained_inputs.input.defined() || trained_inputs.branch.defined();
  work.pass = pass.for_backward(trained, reaches_input(trained, trains_input));
  work.originals.sublayer.heads.cos = work.originals.sublayer.heads.sin = Tensor();
  const SavedOutputGuard without_leak;
  // Without a branch the stream is the caller's own tensor. Unless it is an input of the node,
  // autograd would take it for a new one and give it a history.
  const bool has_constant_stream =
      sublayer.norm.use == InputNorm::Use::kApplied && !trains_input && !inputs.branch.defined();
  if (has_constant_stream) work.results.back() = inputs.input.tensor_data();
  variable_list results = SublayerNode::apply(at::TensorList(edges), &work);
  if (has_constant_stream) results.back() = inputs.input;
  if (has_hooks) below_autograd([&] { pass.finish(); });
  return results;
}

}  // namespace hotops::ops
