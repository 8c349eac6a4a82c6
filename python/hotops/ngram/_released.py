"""Converts the state dicts of DeepSeek's and Qwen's layers to that of an Engram."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from hotops.ngram._averaging import unmatched_constants
from hotops.ngram._embedding import NGramEmbedding

_TABLE = "embedding.weight"


@dataclass(frozen=True)
class _Layout:
    """Maps our names to theirs. `{}` in a name stands for the branch."""

    scheme: str
    weight_offset: float
    table_module: str
    parameters: dict[str, str]
    constants: dict[str, str]


_DEEPSEEK = _Layout(
    scheme="deepseek",
    weight_offset=0.0,
    table_module="multi_head_embedding.embedding.",
    parameters={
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
    table_module="ple_embedding.ngram_embedding.",
    parameters={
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


def convert_released(layer: _Layer, state: dict[str, Any], prefix: str, *, assign: bool) -> None:
    """Rewrites a released layout in `state`, in place. `assign` is `load_state_dict`'s.

    If the hash or the table's shards contradict `layer`, this raises before the layer changes.
    Any other tensor that does not fit keeps its name or its shape, for torch to report.
    """
    for layout in (_DEEPSEEK, _QWEN):
        names = (layout.table_module, *layout.parameters.values(), *layout.constants.values())
        starts = tuple(prefix + name.format(0) for name in names)
        if any(key.startswith(starts) for key in state):
            _check_hash(layer.embedding, layout, state, prefix)
            table = _take_table(layer.embedding, state, prefix + layout.table_module, assign)
            if table is not None:
                state[prefix + _TABLE] = table
            _rename_parameters(layer, layout, state, prefix)
            return


def _check_hash(
    embedding: NGramEmbedding, layout: _Layout, state: dict[str, Any], prefix: str
) -> None:
    """These checkpoints hold only part of the hash. So the module keeps its own, if they agree."""
    hasher = embedding.hasher
    conflicts = []
    if hasher.scheme != layout.scheme:
        conflicts.append(
            f"the checkpoint is of scheme {layout.scheme!r}, but the hasher's is {hasher.scheme!r}"
        )
    index = hasher.layer_ids.index(embedding.layer_id)
    for ours, theirs in layout.constants.items():
        saved, own = state.pop(prefix + theirs, None), hasher._readable(ours)[index]
        if saved is None or saved.is_meta or saved.tolist() == own.tolist():
            continue
        if not saved.is_floating_point() or unmatched_constants({ours: saved}, {ours: own}):
            conflicts.append(
                f"{prefix}{theirs} is {saved.tolist()} in the checkpoint, "
                f"but the hasher's {ours} are {own.tolist()}"
            )
    if conflicts:
        raise RuntimeError("cannot load this Engram layer:\n\t" + "\n\t".join(conflicts))
    for name, _ in hasher.named_buffers():
        state.setdefault(f"{prefix}embedding.hasher.{name}", hasher._readable(name))


def _take_table(
    embedding: NGramEmbedding, state: dict[str, Any], prefix: str, assign: bool
) -> Tensor | None:
    """The table under `prefix`. Qwen's files store it as `shard_0.weight`, `shard_1.weight`..."""
    pattern = re.compile(re.escape(prefix) + r"shard_(\d+)\.weight")
    keys = {int(match[1]): key for key in state if (match := pattern.fullmatch(key))}
    if not keys:
        whole: Tensor | None = state.pop(prefix + "weight", None)
        return whole
    if missing := [f"shard_{number}" for number in range(len(keys)) if number not in keys]:
        raise RuntimeError(
            f"the checkpoint lacks {prefix}{missing[0]}.weight: load all of a table's shards in "
            "one state dict"
        )
    shards: list[Tensor] = [state.pop(keys[number]) for number in range(len(keys))]
    table = embedding.weight
    rows = len(table) if embedding._shard is None else embedding._shard.table_rows
    sizes = [len(shard) for shard in shards]
    if sum(sizes) != rows or any(shard.shape[1:] != table.shape[1:] for shard in shards):
        raise RuntimeError(
            f"the {len(shards)} shards of {prefix}weight hold {sum(sizes)} rows of shape "
            f"{list(shards[0].shape[1:])}, but the table has {rows} of {list(table.shape[1:])}. "
            "Load all of its shards in one state dict, and check table_size and pad_rows_to"
        )
    if assign or table.is_meta or embedding._shard is not None or hasattr(table, "device_mesh"):
        return torch.cat(shards)
    # A released table is about 95 GiB, so avoid a concatenated copy of it.
    for part, shard in zip(torch.split(table.detach(), sizes), shards, strict=True):
        part.copy_(shard.detach())
    return table.detach()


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
