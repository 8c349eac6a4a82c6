"""The contenders of bench_step.py. Each turns a transformers model into a loss function."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

import hotops
from common.records import OURS

Loss = Callable[[Tensor], Tensor]

CHUNK_TOKENS = 4096


def _eager(model: nn.Module, _tokens: int) -> Loss:
    return lambda ids: model(input_ids=ids, labels=ids).loss


def _patched(model: nn.Module, tokens: int) -> Loss:
    hotops.patch(model)
    return _eager(model, tokens)


def _compiled(model: nn.Module, tokens: int) -> Loss:
    # GPT-2 has no loss_type, and transformers' warning about that would cause a graph break.
    model.loss_type = "ForCausalLM"
    # Only the loss is returned, so the compiler needn't keep the logits.
    return torch.compile(_eager(model, tokens), dynamic=False)


def _compiled_without_mask(model: nn.Module, tokens: int) -> Loss:
    """Under torch.compile, transformers builds a slow causal mask, except for custom attention."""
    from transformers import AttentionInterface

    AttentionInterface.register("causal", AttentionInterface()["sdpa"])
    model.set_attn_implementation("causal")
    return _compiled(model, tokens)


def _liger(model: nn.Module, _tokens: int, **loss_options: int) -> Loss:
    if model.config.model_type == "gpt2":
        return _liger_gpt2(model, **loss_options)
    import liger_kernel.transformers

    getattr(liger_kernel.transformers, f"apply_liger_kernel_to_{model.config.model_type}")(
        model=model
    )
    return lambda ids: model(input_ids=ids, labels=ids, **loss_options).loss


def _liger_in_large_chunks(model: nn.Module, tokens: int) -> Loss:
    # Liger's chunk of logits is about this many times the size of the hidden states.
    config = model.config
    multiple = math.ceil(CHUNK_TOKENS * config.vocab_size / (tokens * config.hidden_size))
    return _liger(model, tokens, chunk_mem_const=multiple)


def _liger_gpt2(model: nn.Module, **loss_options: int) -> Loss:
    """Liger has no patch for GPT-2, so this applies the two of its ops that fit."""
    from liger_kernel.ops import LigerLayerNormFunction
    from liger_kernel.transformers.model.loss_utils import LigerForCausalLMLoss

    def layer_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
        return LigerLayerNormFunction.apply(x, norm.weight, norm.bias, norm.eps)

    def loss(ids: Tensor) -> Tensor:
        hidden = model.transformer(ids).last_hidden_state
        weight = model.lm_head.weight
        return LigerForCausalLMLoss(hidden, weight, ids, hidden.shape[-1], **loss_options)

    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.forward = functools.partial(layer_norm, module)
    return loss


# Each takes the model and the number of tokens in a batch.
CONTENDERS: dict[str, Callable[[nn.Module, int], Loss]] = {
    OURS: _patched,
    "eager": _eager,
    "compile": _compiled,
    "compile-tuned": _compiled_without_mask,
    "liger": _liger,
    "liger-tuned": _liger_in_large_chunks,
}
