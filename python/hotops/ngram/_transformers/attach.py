"""attach: adds Engram layers to a transformers model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hotops.ngram._embedding import NGramEmbedding
from hotops.ngram._engram import Engram
from hotops.ngram._hasher import NGramHasher
from hotops.ngram._transformers import adapters
from hotops.ngram._transformers.adapter_notice import guard_load_adapter
from hotops.ngram._transformers.decoder import Branches, Decoder, find_branches, find_decoder
from hotops.ngram._transformers.history import Window
from hotops.ngram._transformers.hooks import LayerHook, OuterHooks, StackHooks
from hotops.ngram._transformers.record import make_record, write_record
from hotops.ngram._transformers.vocabulary import ModelHasher, id_count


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
    dtype: torch.dtype | None = None,
) -> list[Engram]:
    """Puts an `Engram` in front of each decoder layer in `hasher.layer_ids`, and returns them.

    The model changes in place, but its output does not until it is trained. `save_pretrained`
    then saves the new layers too, and `hotops.ngram.from_pretrained` loads the whole.

    Args:
        model: A transformers model, or a PEFT model around one.
        dtype: Of the new parameters. By default it is at least float32, since torch's optimizers
            round most updates of 16-bit ones away. A sparse table defaults to the model's dtype,
            as `SparseRowAdam` rounds stochastically.

    The other arguments are `NGramEmbedding`'s and `Engram`'s.
    """
    check_transformers_version()
    from transformers import PreTrainedModel

    base = adapters.unwrapped(model)
    if not isinstance(base, PreTrainedModel):
        raise TypeError(
            f"attach: expected a transformers model, but got {type(model).__name__}. "
            "Attach before wrapping or compiling it"
        )
    decoder = find_decoder(base)
    if not isinstance(hasher, NGramHasher):
        raise TypeError(f"attach: expected hasher to be an NGramHasher, but got {hasher!r}")
    if any(hasattr(block, "engram") for block in decoder.blocks):
        raise ValueError("attach: this model already has Engram layers")
    if max(hasher.layer_ids) >= len(decoder.blocks):
        raise ValueError(
            f"attach: expected the hasher's layer_ids to be below the model's "
            f"{len(decoder.blocks)} layers, but got {hasher.layer_ids}"
        )
    adapters.check_adapters_can_save_layers(model)
    options = {
        "head_dim": head_dim,
        "sparse": sparse,
        "pin_memory": pin_memory,
        "conv_kernel": conv_kernel,
        "bias": bias,
        "norm_eps": norm_eps,
    }
    engrams = add_layers(base, decoder, find_branches(base, decoder), hasher, options, dtype)
    adapters.adopt_new_layers(model, engrams)
    return engrams


def check_transformers_version() -> None:
    """Before 5.4, a static cache did not count its positions, which decoding relies on."""
    import transformers

    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 4):
        raise ImportError(
            f"Engram layers need transformers 5.4 or newer, but {transformers.__version__} is "
            "installed. Run: pip install --upgrade transformers"
        )


def add_layers(
    model: Any,
    decoder: Decoder,
    branches: Branches,
    hasher: NGramHasher,
    options: Mapping[str, Any],
    dtype: torch.dtype | None = None,
) -> list[Engram]:
    """Makes the layers, and changes the model only once nothing more can fail."""
    stack, blocks = decoder.stack, decoder.blocks
    engrams = [
        _make_layer(decoder, layer_id, branches, hasher, dtype, **options)
        for layer_id in hasher.layer_ids
    ]
    ids = id_count(model, stack)
    for layer_id, engram in zip(hasher.layer_ids, engrams, strict=True):
        block = blocks[layer_id]
        block.register_forward_pre_hook(LayerHook(block, layer_id, branches.dim), with_kwargs=True)
        block.add_module("engram", engram)
    hooked: list[tuple[nn.Module, OuterHooks | StackHooks]] = [
        (outer, OuterHooks(outer, is_outermost=outer is model)) for outer in decoder.outer_models
    ]
    hooked.append((stack, StackHooks(stack, Window(engrams[0]), ids)))
    for module, hooks in hooked:
        module.register_forward_pre_hook(hooks.before, with_kwargs=True)
        module.register_forward_hook(hooks.after, always_call=True)
    write_record(model, stack, make_record(engrams[0], branches))
    guard_load_adapter()
    return engrams


def _make_layer(
    decoder: Decoder,
    layer_id: int,
    branches: Branches,
    hasher: NGramHasher,
    dtype: torch.dtype | None,
    *,
    head_dim: int,
    sparse: bool,
    pin_memory: bool,
    **options: Any,
) -> Engram:
    block = decoder.blocks[layer_id]
    # Quantized weights are integers or 8-bit floats, and say nothing of the model's dtype.
    like = next(p for p in block.parameters() if p.is_floating_point() and p.dtype.itemsize > 1)
    wide = torch.promote_types(like.dtype, torch.float32)
    embedding = NGramEmbedding(
        ModelHasher.copy_of(hasher),  # One for each layer, as they may be on different devices.
        head_dim,
        layer_id=layer_id,
        sparse=sparse,
        pin_memory=pin_memory,
        device=like.device,
        dtype=dtype or (like.dtype if sparse else wide),
    )
    engram = Engram(
        embedding,
        decoder.stack.config.hidden_size,
        branches=branches.number,
        device=like.device,
        dtype=dtype or wide,
        **options,
    )
    # Only the value starts at zero. It gets a gradient at once, and then all the rest does.
    for parameter in engram.value_proj.parameters():
        nn.init.zeros_(parameter)
    return engram.train(block.training)
