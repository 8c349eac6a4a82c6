"""Finds the packed documents that a decoder layer keeps apart, when no 4-D mask says so.

A call can mark documents by position_ids, cu_seq_lens_q or seq_idx, but which marks take effect
depends on the attention implementation and on the other arguments. sdpa, for one, ignores
position_ids if there is a padding mask or a cache. Engram layers must ignore the same marks.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hotops.ngram._transformers.masks import sees_previous

MARKS = ("position_ids", "cu_seq_lens_q", "seq_idx")
# These learn of documents through the mask that the model builds for them, and in no other way.
_MASK_ONLY = ("eager", "sdpa", "flex_attention", None)
_FLASH_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def documents_in_attention(
    implementation: str | None, arguments: Mapping[str, Any], layer_mask: Any, tokens: Tensor | None
) -> Tensor | None:
    """A number for each position that changes where a document starts, or None for one a row.

    Args:
        arguments: The model's, with `input_ids` as [batch, seq].
        layer_mask: The mask that the model has built for the layer.
        tokens: Which positions are not padding.
    """
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as mask_builders

    builder = mask_builders.get(implementation)
    if builder is mask_builders["flash_attention_2"]:
        return None if layer_mask is not None else _documents_in_flash_attention(arguments)
    if implementation not in _MASK_ONLY and (documents := _by_bounds(arguments)) is not None:
        return documents
    positions = _positions(arguments)
    if layer_mask is not None and len(layer_mask.shape) == 4:
        # A mark must agree, or the chunks of chunked attention would count as documents.
        marks = [] if positions is None else [positions.diff() != 1]
        bounds = arguments.get("cu_seq_lens_q")  # A patched model's masks follow it.
        if isinstance(bounds, Tensor) and (numbers := _by_bounds(arguments)) is not None:
            marks.append(numbers.diff() != 0)
        if not marks:
            return None
        starts = (marks[0] | marks[-1]) & ~sees_previous(layer_mask, marks[0].shape[1] + 1)
    elif positions is not None and builder is None:  # A custom one, which gets no mask to go by.
        starts = positions.diff() <= 0
    else:
        return None
    return _numbered(starts if tokens is None else starts & tokens[:, 1:] & tokens[:, :-1])


def documents_without_attention(arguments: Mapping[str, Any], has_cache: bool) -> Tensor | None:
    """For a recurrent layer: by its own marks, or else as the model's attention layers go."""
    if (documents := _by_bounds(arguments)) is not None:
        return documents
    positions = _positions(arguments)
    if positions is None or has_cache or arguments.get("attention_mask") is not None:
        return None
    return _numbered(positions.diff() != 1)


def _documents_in_flash_attention(arguments: Mapping[str, Any]) -> Tensor | None:
    if all(arguments.get(name) is not None for name in _FLASH_BOUNDS):
        return _by_bounds(arguments)
    positions = _positions(arguments)
    if positions is None or len(positions) > 1:
        return None
    return (positions == positions.min()).cumsum(1)


def _by_bounds(arguments: Mapping[str, Any]) -> Tensor | None:
    input_ids = arguments["input_ids"]
    if (bounds := arguments.get("cu_seq_lens_q")) is not None:
        places = torch.arange(input_ids.numel(), device=input_ids.device).view_as(input_ids)
        return torch.searchsorted(bounds.to(places).flatten().contiguous(), places, right=True)
    numbers: Tensor | None = arguments.get("seq_idx")
    return None if numbers is None else numbers.to(input_ids.device).expand_as(input_ids)


def _positions(arguments: Mapping[str, Any]) -> Tensor | None:
    input_ids, positions = arguments["input_ids"], arguments.get("position_ids")
    if not isinstance(positions, Tensor):
        return None
    # Multimodal RoPE has several sets of positions, of which the first counts the tokens.
    positions = positions.reshape(-1, input_ids.shape[1])[: len(input_ids)]
    return positions.to(input_ids.device).expand_as(input_ids)


def _numbered(starts: Tensor) -> Tensor:
    """`starts` has no entry for a row's first position."""
    return functional.pad(starts, (1, 0)).cumsum(1)
