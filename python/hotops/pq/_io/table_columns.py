"""Chooses the columns of an Arrow table that hold the vectors, and turns them into arrays."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hotops.data._arrays import flags_of

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_LARGEST_EXACT_INTEGER = 2**53


@dataclass(frozen=True)
class Column:
    path: tuple[str, ...]  # the column's name, then those of the fields within it
    kind: Any

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def holds_vectors(self) -> bool:
        return isinstance(self.kind, _LISTS) and _is_real(self.kind.value_type)

    def width_in(self, batch: Any) -> int:
        """Goes by the batch's first row, which is the file's first."""
        if not self.holds_vectors:
            return 1
        width: int = pc.list_value_length(self._array(batch, 0, 1, 0))[0].as_py()
        if width == 0:
            raise ValueError(f"expected a vector in {self.name!r}, but row 0 has an empty list")
        return width

    def rows(self, batch: Any, start: int, stop: int, first_row: int, width: int) -> NDArray[Any]:
        """The batch's rows from `start` to `stop`. Its first row is the file's `first_row`."""
        values = self._array(batch, start, stop, first_row)
        first_row += start
        if self.holds_vectors:
            lengths = _as_numpy(pc.list_value_length(values))
            if (is_other := lengths != width).any():
                row = is_other.argmax()
                raise ValueError(
                    f"expected every vector in {self.name!r} to have {width} values, "
                    f"but row {first_row + row} has {lengths[row]}"
                )
            values = values.flatten()
            self._check_no_null(values, first_row, width)
        return _as_numpy(values).reshape(-1, width)

    def _array(self, batch: Any, start: int, stop: int, first_row: int) -> Any:
        array = batch[self.path[0]]
        # An Arrow file's offsets are used as they are stored, so damaged ones would crash.
        array.validate()
        array = array[start:stop]
        if len(self.path) > 1:
            array = pc.struct_field(array, list(self.path[1:]))
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        array.validate(full=True)
        self._check_no_null(array, first_row + start, 1)
        return array

    def _check_no_null(self, values: Any, first_row: int, width: int) -> None:
        if values.null_count > 0:
            row = first_row + flags_of(values.is_null()).argmax() // width
            raise ValueError(f"row {row} holds a null in {self.name!r}")


def chosen_columns(schema: Any, names: Sequence[str]) -> list[Column]:
    """The named columns or, without names, the only one that holds vectors."""
    columns = list(_columns(schema, ()))
    if not names:
        vectors = [column for column in columns if column.holds_vectors]
        if len(vectors) > 1:
            raise ValueError(f"several columns hold vectors: {_listed(vectors)}. Name the --column")
        if not vectors:
            raise ValueError(
                f"no column holds lists of numbers: {_listed(columns)}. "
                "To join columns of plain numbers, give --column once for each"
            )
        names = [vectors[0].name]
    by_name: dict[str, list[Column]] = {}
    for column in columns:
        by_name.setdefault(column.name, []).append(column)
    for name in names:
        if len(found := by_name.get(name, [])) != 1:
            raise ValueError(f"expected one {name!r} among the columns {_listed(columns)}")
        if not (found[0].holds_vectors or _is_real(found[0].kind)):
            raise ValueError(
                f"expected numbers or lists of numbers in {name!r}, but got {found[0].kind!s:.80}"
            )
    return [by_name[name][0] for name in names]


def side_by_side(columns: list[Column], parts: list[NDArray[Any]], rows: range) -> NDArray[Any]:
    """Joins the columns' `parts`, which are the file's `rows`."""
    if len(parts) == 1:
        return parts[0]
    dtype = functools.reduce(np.promote_types, {part.dtype for part in parts})
    for column, part in zip(columns, parts, strict=True):
        if dtype.kind == "f" and part.dtype.kind in "iu" and part.itemsize == 8:
            is_large = (part > _LARGEST_EXACT_INTEGER) | (part < -_LARGEST_EXACT_INTEGER)
            if is_large.any():
                raise ValueError(
                    f"row {rows[is_large.any(1).argmax()]} holds an integer beyond 2^53 in "
                    f"{column.name!r}, which joining it with the other columns would round. "
                    "Subtract that column's offset, or store it as floats"
                )
    return np.concatenate(parts, axis=1, dtype=dtype)


def _columns(fields: Iterable[Any], above: tuple[str, ...]) -> Iterator[Column]:
    for field in fields:
        kind, path = field.type, (*above, field.name)
        if pa.types.is_struct(kind):
            yield from _columns(kind, path)
        else:
            is_extension = isinstance(kind, pa.BaseExtensionType)
            yield Column(path, kind.storage_type if is_extension else kind)


def _listed(columns: list[Column]) -> str:
    names = ", ".join(f"{column.name!r} ({column.kind!s:.60})" for column in columns[:10])
    return names + f" and {len(columns) - 10:,} more" * (len(columns) > 10)


def _is_real(kind: Any) -> bool:
    types = pa.types
    tests = types.is_floating, types.is_integer, types.is_boolean, types.is_decimal
    return any(is_of_kind(kind) for is_of_kind in tests)


def _as_numpy(values: Any) -> NDArray[Any]:
    """Without a copy where possible. `to_numpy` would import pandas if it is installed."""
    if pa.types.is_boolean(values.type):
        return flags_of(values)
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.float64())
    kind = values.type
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    size = kind.byte_width
    return np.frombuffer(values.buffers()[1], f"{letter}{size}", len(values), size * values.offset)
