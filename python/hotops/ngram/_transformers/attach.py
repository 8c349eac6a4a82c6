"""attach: adds Engram layers to a transformers model, and notes them in its config."""

import copy
import inspect
import warnings
from typing import Any

import torch
from torch import nn

from hotops.ngram._embedding import NGramEmbedding
from hotops.ngram._engram import Engram
from hotops.ngram._hasher import NGramHasher
from hotops.ngram._transformers.hooks import StackHooks, add_memory

RECORD_KEY = "hotops_engram"
FORMAT_VERSION = 1
# transformers reads this key from config.json and quotes it in an error. Without it, its own
# from_pretrained would return the model less its Engram layers, with only a logged warning.
_STOP_KEY = "attn_implementation"
_STOP_NOTICE = "this model has Engram layers, so load it with hotops.ngram.from_pretrained"


def attach(
    model: nn.Module,
    hasher: NGramHasher,
    head_dim: int = 64,
    *,
    sparse: bool = False,
    pin_memory: bool = False,
    conv_kernel: int | None = 4,
    bias: bool = True,
    norm_eps: float | None = None,
) -> list[Engram]:
    """Puts an `Engram` in front of each decoder layer in `hasher.layer_ids`, and returns them.

    The model changes in place, but its output does not until it is trained. `save_pretrained`
    then saves the new layers too, and `hotops.ngram.from_pretrained` loads the whole. The other
    arguments are `NGramEmbedding`'s and `Engram`'s.
    """
    stack, blocks = _find_stack(model)
    if not isinstance(hasher, NGramHasher):
        raise TypeError(f"attach: expected hasher to be an NGramHasher, but got {hasher!r}")
    if any(hasattr(block, "engram") for block in blocks):
        raise ValueError("attach: this model already has Engram layers")
    if max(hasher.layer_ids) >= len(blocks):
        raise ValueError(
            f"attach: expected the hasher's layer_ids to be below the model's {len(blocks)} "
            f"layers, but got {hasher.layer_ids}"
        )
    config: Any = stack.config

    def make(layer_id: int) -> Engram:
        like = next(p for p in blocks[layer_id].parameters() if _is_plain_float(p.dtype))
        place: dict[str, Any] = {"device": like.device, "dtype": like.dtype}
        # A hasher for each, as the layers may be on different devices.
        own_hasher = copy.deepcopy(hasher)
        embedding = NGramEmbedding(
            own_hasher, head_dim, layer_id=layer_id, sparse=sparse, pin_memory=pin_memory, **place
        )
        engram = Engram(
            embedding,
            config.hidden_size,
            conv_kernel=conv_kernel,
            bias=bias,
            norm_eps=norm_eps,
            **place,
        )
        # The value alone starts at zero. It gets a gradient at once, and then all the rest does.
        for parameter in engram.value_proj.parameters():
            nn.init.zeros_(parameter)
        return engram.train(blocks[layer_id].training)

    engrams = [make(layer_id) for layer_id in hasher.layer_ids]
    tables = [engram.embedding.weight for engram in engrams]
    if not sparse and any(table.element_size() == 2 and not table.is_meta for table in tables):
        warnings.warn(
            "attach: torch's optimizers round away most updates to a dense 16-bit table. Load the "
            "model in float32, call float() on each returned layer, or pass sparse=True",
            stacklevel=2,
        )
    for layer_id, engram in zip(hasher.layer_ids, engrams, strict=True):
        blocks[layer_id].add_module("engram", engram)
        blocks[layer_id].register_forward_pre_hook(add_memory, with_kwargs=True)
    hooks = StackHooks(inspect.signature(stack.forward))
    stack.register_forward_pre_hook(hooks.before, with_kwargs=True)
    stack.register_forward_hook(hooks.after, always_call=True)
    _note_in_config(model, _record(engrams[0]))
    return engrams


def _find_stack(model: Any) -> tuple[nn.Module, nn.ModuleList]:
    """The module that takes the ids and calls the decoder layers, and those layers."""
    from transformers import PreTrainedModel

    name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"attach: expected a transformers model, but got {name}. "
            "Attach before wrapping or compiling it"
        )
    if not model.config.is_encoder_decoder:
        for stack in model.modules():
            if not isinstance(stack, PreTrainedModel):
                continue
            if "input_ids" not in inspect.signature(stack.forward).parameters:
                continue
            depth = getattr(stack.config, "num_hidden_layers", None)
            for child in stack.children():
                if isinstance(child, nn.ModuleList) and len(child) == depth:
                    return stack, child
    raise ValueError(f"attach: expected a model with one stack of decoder layers, but got {name}")


def _is_plain_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _record(engram: Engram) -> dict[str, Any]:
    """What rebuilds the layers' shapes. The multipliers and the token map go with the weights."""
    embedding, hasher = engram.embedding, engram.embedding.hasher
    return {
        "format_version": FORMAT_VERSION,
        "has_token_map": hasher.token_map is not None,
        "hasher": {
            "vocab_size": hasher.vocab_size,
            "orders": list(hasher.orders),
            "heads": hasher.heads,
            "layer_ids": list(hasher.layer_ids),
            "pad_id": hasher.pad_id,
            "scheme": hasher.scheme,
            "eos_id": hasher.eos_id,
            "primes": hasher._readable("primes").tolist(),
            "offsets": hasher._readable("offsets").tolist(),
        },
        "layer": {
            "head_dim": embedding.head_dim,
            "sparse": embedding.sparse,
            "pin_memory": embedding.pin_memory,
            "conv_kernel": engram.conv_kernel,
            "bias": engram.value_proj.bias is not None,
            "norm_eps": None if engram.norm_eps is None else float(engram.norm_eps),
        },
    }


def _note_in_config(model: nn.Module, record: dict[str, Any]) -> None:
    # On a copy, because other models may have been built from the same config.
    shared = model.config
    config = copy.copy(shared)
    setattr(config, RECORD_KEY, record)
    setattr(config, _STOP_KEY, _STOP_NOTICE)
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = config
