"""Renames the parameters of DeepSeek's and Qwen's layers to those of an Engram."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from hotops.ngram._embedding import NGramEmbedding


@dataclass(frozen=True)
class _Layout:
    """From our names to theirs. `{}` in a name stands for the branch."""

    scheme: str
    weight_offset: float
    parameters: dict[str, str]
    constants: dict[str, str]


_DEEPSEEK = _Layout(
    scheme="deepseek",
    weight_offset=0.0,
    parameters={
        "embedding.weight": "multi_head_embedding.embedding.weight",
        "key_proj.weight": "key_projs.{}.weight",
        "key_proj.bias": "key_projs.{}.bias",
        "key_norm": "norm1.{}.weight",
        "query_norm": "norm2.{}.weight",
        "conv_norm": "short_conv.norms.{}.weight",
        "conv_weight": "short_conv.conv.weight",
    },
    constants={"offsets": "multi_head_embedding.offsets"},
)
_QWEN = _Layout(
    scheme="qwen",
    weight_offset=1.0,
    parameters={
        "embedding.weight": "ple_embedding.ngram_embedding.weight",
        "key_norm": "norm_key.weight",
        "query_norm": "norm_query.weight",
        "conv_norm": "norm_conv.weight",
        "conv_weight": "conv1d.weight",
    },
    constants={
        "multipliers": "ple_embedding.layer_multipliers",
        "primes": "ple_embedding.ngram_heads_vocab_sizes",
        "offsets": "ple_embedding.ngram_heads_offsets",
    },
)


class _Layer(Protocol):
    """What the conversion needs to know of an Engram."""

    embedding: NGramEmbedding
    branches: int
    weight_offset: float

    def named_parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]: ...


def rename_released(layer: _Layer, state: dict[str, Any], prefix: str) -> list[str]:
    """Rewrites a released layout in `state`, in place, and returns what contradicts `layer`.

    A tensor that does not fit keeps its name or its shape, for torch to report.
    """
    for layout in (_DEEPSEEK, _QWEN):
        if any(prefix + theirs.format(0) in state for theirs in layout.parameters.values()):
            _rename_parameters(layer, layout, state, prefix)
            return _settle_hash(layer, layout, state, prefix)
    return []


def _rename_parameters(layer: _Layer, layout: _Layout, state: dict[str, Any], prefix: str) -> None:
    own = dict(layer.named_parameters())
    for ours, theirs in layout.parameters.items():
        count = layer.branches if "{}" in theirs else 1
        keys = [prefix + theirs.format(branch) for branch in range(count)]
        if ours not in own or not all(key in state for key in keys):
            continue
        parts = [state.pop(key) for key in keys]
        tensor: Tensor = parts[0] if count == 1 else torch.cat(parts)
        is_by_branch = "." not in ours
        if is_by_branch and tensor.numel() == own[ours].numel():
            tensor = tensor.reshape(own[ours].shape)
        if ours.endswith("_norm") and layout.weight_offset != layer.weight_offset:
            tensor = tensor.double() + (layout.weight_offset - layer.weight_offset)
            tensor = tensor.to(own[ours].dtype)
        state[prefix + ours] = tensor


def _settle_hash(layer: _Layer, layout: _Layout, state: dict[str, Any], prefix: str) -> list[str]:
    """These checkpoints hold at most a part of the hash, so the module's stays, if it agrees."""
    hasher = layer.embedding.hasher
    conflicts = []
    if hasher.scheme != layout.scheme:
        conflicts.append(
            f"the checkpoint is of scheme {layout.scheme!r}, but the hasher's is {hasher.scheme!r}"
        )
    index = hasher.layer_ids.index(layer.embedding.layer_id)
    for ours, theirs in layout.constants.items():
        saved, own = state.pop(prefix + theirs, None), getattr(hasher, ours)[index]
        if saved is not None and not own.is_meta and saved.tolist() != own.tolist():
            conflicts.append(
                f"{prefix}{theirs} is {saved.tolist()} in the checkpoint, "
                f"but the hasher's {ours} are {own.tolist()}"
            )
    for key, value in layer.embedding.state_dict(prefix=prefix + "embedding.").items():
        if key != prefix + "embedding.weight":
            state.setdefault(key, value)
    return conflicts
