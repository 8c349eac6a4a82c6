"""Checks that a checkpoint's hash can replace a module's."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ngram._averaging import is_truncated_copy, unmatched_constants, was_rounded


class TableSize(NamedTuple):
    layer_index: int
    pad_rows_to: int
    rows: int


def rows_needed(primes: Tensor, offsets: Tensor, layer_index: int, pad_rows_to: int) -> int:
    end = int((offsets[layer_index] + primes[layer_index]).max())
    return end + -end % pad_rows_to


def find_conflicts(
    saved: Mapping[str, Any],
    prefix: str,
    own: Mapping[str, Tensor],
    settings: Mapping[str, object],
    tables: Sequence[TableSize],
) -> list[str]:
    """One message for each reason to refuse the constants `saved` in place of `own`."""
    conflicts = [
        f"{prefix}{name} is {type(value).__name__} in the checkpoint, but a tensor in the module"
        for name, value in saved.items()
        if not isinstance(value, Tensor)
    ]
    if conflicts or not saved:
        return conflicts
    if missing := [prefix + name for name in own if name not in saved]:
        conflicts.append(f"the checkpoint holds only part of the hash: it lacks {missing}")
    saved = {name: value for name, value in saved.items() if not value.is_meta}
    if was_rounded(saved):
        if unmatched := [prefix + name for name in unmatched_constants(saved, own)]:
            conflicts.append(_rounding_message(unmatched))
        return conflicts
    if wrong_dtypes := [
        f"{prefix}{name} is {value.dtype} in the checkpoint, but {own[name].dtype} in the module"
        for name, value in saved.items()
        if value.dtype != own[name].dtype
    ]:
        return conflicts + wrong_dtypes
    if "_settings_json" in saved:
        try:
            theirs = json.loads(bytes(saved["_settings_json"].tolist()))
        except ValueError:
            return [*conflicts, _rounding_message([prefix + "_settings_json"])]
        conflicts += [
            f"{prefix}{name} is {theirs.get(name)} in the checkpoint, but {value} in the module"
            for name, value in settings.items()
            if theirs.get(name) != value
        ]
    conflicts = conflicts or [
        f"{prefix}{name} has shape {list(value.shape)} in the checkpoint, "
        f"but {list(own[name].shape)} in the module"
        for name, value in saved.items()
        if value.shape != own[name].shape
    ]
    if conflicts or not {"multipliers", "primes", "offsets"} <= saved.keys():
        return conflicts
    # An average in float64 can keep the multipliers, and lose 1 elsewhere in the cast to integers.
    if torch.equal(saved["multipliers"].cpu(), own["multipliers"].cpu()) and (
        truncated := [prefix + name for name in saved if is_truncated_copy(saved[name], own[name])]
    ):
        return [_rounding_message(truncated)]
    return [
        f"{prefix}primes need a table of {needed} rows in the checkpoint, but the module's has "
        f"{rows}: build the hasher with the checkpoint's table_size or primes"
        for layer_index, pad_rows_to, rows in tables
        if (needed := rows_needed(saved["primes"], saved["offsets"], layer_index, pad_rows_to))
        != rows
    ]


def _rounding_message(keys: list[str]) -> str:
    return (
        f"averaging or a cast to floats has rounded the checkpoint's hash, and {keys} do not "
        "match the module's. Build the hasher as the checkpoint's was built, or put back "
        "the hasher's entries from a state dict that was neither averaged nor cast"
    )
