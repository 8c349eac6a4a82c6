"""Finds what keeps a checkpoint's hash from taking the place of a module's."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class TableSize(NamedTuple):
    layer_index: int
    pad_rows_to: int
    rows: int


def rows_needed(primes: Tensor, offsets: Tensor, layer_index: int, pad_rows_to: int) -> int:
    end = int((offsets[layer_index] + primes[layer_index]).max())
    return end + -end % pad_rows_to


def find_conflicts(
    state_dict: Mapping[str, Any],
    prefix: str,
    buffers: Mapping[str, Tensor],
    settings: Mapping[str, object],
    tables: Sequence[TableSize],
) -> list[str]:
    """One message for each reason to refuse the hash that `state_dict` holds under `prefix`."""
    saved = {name: state_dict[prefix + name] for name in buffers if prefix + name in state_dict}
    # Loading would cast them back, but a float has already rounded the multipliers.
    conflicts = [
        f"{prefix}{name} is {found} in the checkpoint, but {buffers[name].dtype} in the module"
        for name, value in saved.items()
        if (found := getattr(value, "dtype", type(value))) != buffers[name].dtype
    ]
    if conflicts or not saved:
        return conflicts
    if missing := [prefix + name for name in buffers if name not in saved]:
        conflicts.append(f"the checkpoint holds only part of the hash: it lacks {missing}")
    saved = {name: value for name, value in saved.items() if not value.is_meta}
    if "multipliers" in saved and not (saved["multipliers"] % 2).all():
        conflicts.append(
            f"{prefix}multipliers must be odd: averaging the model's buffers has rounded them"
        )
    if "_settings_json" in saved:
        theirs = json.loads(bytes(saved["_settings_json"].tolist()))
        conflicts += [
            f"{prefix}{name} is {theirs.get(name)} in the checkpoint, but {value} in the module"
            for name, value in settings.items()
            if theirs.get(name) != value
        ]
    conflicts = conflicts or [
        f"{prefix}{name} has shape {list(value.shape)} in the checkpoint, "
        f"but {list(buffers[name].shape)} in the module"
        for name, value in saved.items()
        if value.shape != buffers[name].shape
    ]
    if conflicts or not {"primes", "offsets"} <= saved.keys():
        return conflicts
    return [
        f"{prefix}primes need a table of {needed} rows in the checkpoint, but the module's has "
        f"{rows}: build the hasher with the checkpoint's table_size or primes"
        for layer_index, pad_rows_to, rows in tables
        if (needed := rows_needed(saved["primes"], saved["offsets"], layer_index, pad_rows_to))
        != rows
    ]
