"""Works out which rotary embedding (RoPE) a function computes, by running it on small integers.

A trace has shown that the function only moves, adds and multiplies values, and treats all tokens
alike. It is then a polynomial, and two polynomials that agree on random inputs are the same.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.nn._fast_path import fast_ops, is_tracing

# The dims before the last, as letters: batch, heads, sequence, and a multimodal position's 3 axes.
_HEAD_DIMS = ("bhs", "bsh", "sh")
_TABLE_DIMS = ("bs", "1s", "s", "s1", "b1s", "11s", "bs1", "1s1", "3bs", "31s")
_PROBE_SIZES = {"b": 2, "h": 7, "s": 5, "1": 1, "3": 3}


class Operand(NamedTuple):
    """What the function's arithmetic may depend on, of a tensor."""

    dtype: torch.dtype
    rank: int
    width: int


class Layout(NamedTuple):
    """How to get the function's result from `apply_rotary`."""

    head_dims: str
    table_dims: str
    interleaved: bool
    regroups: bool  # Pairs come in as neighbours, and go out half the width apart.
    # Where each column's cosine and then each column's sine is, in the tables laid side by side.
    # Empty if the tables are just those.
    columns: tuple[int, ...]
    sine_sign: int

    def fits(self, heads: Sequence[Tensor], tables: Sequence[Tensor]) -> bool:
        q, k, table = heads[0], heads[-1], tables[0]
        if tables[-1].shape != table.shape:
            return False
        for dim, letter in enumerate(self.head_dims):
            if letter != "h" and q.shape[dim] != k.shape[dim]:
                return False
        for dim, letter in enumerate(self.table_dims):
            at = self.head_dims.find(letter)
            if table.shape[dim] != (_PROBE_SIZES[letter] if at < 0 else q.shape[at]):
                return False
        return True

    def rotate(self, heads: Sequence[Tensor], tables: Sequence[Tensor]) -> Sequence[Tensor]:
        cos, sin = tables if self._takes_tables() else self._cos_and_sin(tables)
        if cos.dtype not in (heads[0].dtype, torch.float32):
            cos, sin = cos.float(), sin.float()
        dims = self.head_dims
        heads = heads if dims == "bhs" else [_heads_first(each, dims) for each in heads]
        if self.regroups:
            heads = [
                torch.unflatten(each, -1, (-1, 2)).transpose(-1, -2).flatten(-2) for each in heads
            ]
        q = heads[0]
        k = heads[1] if len(heads) == 2 else q.new_empty(q.shape[0], 0, *q.shape[2:])
        rotated = fast_ops(q).apply_rotary(q, k, cos, sin, self.interleaved)
        rotated = rotated[: len(heads)]
        return rotated if dims == "bhs" else [_heads_back(each, dims) for each in rotated]

    def _takes_tables(self) -> bool:
        """Whether the kernel can read them as they are."""
        return len(self.columns) == 0 and self.table_dims in ("bs", "1s", "s", "b1s", "11s")

    def _cos_and_sin(self, tables: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        rows = [_rows(each, self.table_dims) for each in tables]
        if not self.columns:
            return rows[0], rows[1]
        joined = torch.cat(rows, -1) if len(rows) > 1 else rows[0]
        cos, sin = joined.index_select(-1, _index(self.columns, joined.device)).chunk(2, -1)
        return cos, sin if self.sine_sign > 0 else -sin


def _heads_first(x: Tensor, dims: str) -> Tensor:
    return x if dims == "bhs" else (x if dims == "bsh" else x.unsqueeze(0)).transpose(1, 2)


def _heads_back(x: Tensor, dims: str) -> Tensor:
    if dims == "bhs":
        return x
    return x.transpose(1, 2) if dims == "bsh" else x.transpose(1, 2).squeeze(0)


def _rows(table: Tensor, dims: str) -> Tensor:
    """As [sequence, values] or [batch, sequence, values]."""
    if table.is_complex():
        table = torch.view_as_real(table).flatten(-2)
    if dims[0] == "3":
        return table.movedim(0, -2).flatten(-2)
    if dims[-1] == "1":
        return table.squeeze(-2)
    return table.squeeze(1) if len(dims) == 3 else table


_indices: dict[tuple[tuple[int, ...], torch.device], Tensor] = {}


def _index(columns: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept, since a copy to the GPU would wait for it."""
    if torch.compiler.is_compiling() or is_tracing():
        return torch.tensor(columns, device=device)
    if (columns, device) not in _indices:
        with torch.inference_mode(False):
            _indices[columns, device] = torch.tensor(columns, device=device)
    return _indices[columns, device]


Function = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def find_layouts(
    function: Function, heads: Sequence[Operand], tables: Sequence[Operand]
) -> list[Layout]:
    """Each layout in which `function(heads, tables)` is a rotary embedding."""
    if len({(each.rank, each.width) for each in heads}) > 1 or len(set(tables)) > 1:
        return []
    candidates = [
        (head_dims, table_dims)
        for head_dims, table_dims in itertools.product(_HEAD_DIMS, _TABLE_DIMS)
        if (len(head_dims) + 1, len(table_dims) + 1) == (heads[0].rank, tables[0].rank)
        and ("b" in head_dims or "b" not in table_dims)
    ]

    def probe_all() -> list[Layout]:
        found = (_Probe(function, heads, tables, *dims).layout() for dims in candidates)
        return [layout for layout in found if layout is not None]

    # A new thread has none of the caller's modes: autocast, checkpoint, tracer or default device.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(probe_all).result()


class _Probe:
    def __init__(
        self,
        function: Function,
        heads: Sequence[Operand],
        tables: Sequence[Operand],
        head_dims: str,
        table_dims: str,
    ) -> None:
        self._function, self._heads, self._tables = function, heads, tables
        self._head_dims, self._table_dims = head_dims, table_dims
        self._generator = torch.Generator().manual_seed(0)

    def layout(self) -> Layout | None:
        try:
            return next((each for each in self._guesses() if self._agrees(each)), None)
        except Exception:  # The function doesn't take tensors of these shapes.
            return None

    def _guesses(self) -> list[Layout]:
        """Head i is 1 in column i, and each table entry has its own number. The result then says
        which entry multiplies each column of the input, for each column of the output."""
        size = self._heads[0].width
        sizes = _PROBE_SIZES | {"h": size}
        basis = torch.eye(size, dtype=torch.float32).view(1, size, 1, size)
        basis = basis.expand(sizes["b"] if "b" in self._head_dims else 1, -1, sizes["s"], -1)
        heads = [_heads_back(basis, self._head_dims).contiguous()] * len(self._heads)
        tables, count = self._numbered_tables()
        result = self._function(heads, tables)[0]
        matrix = _heads_first(result, self._head_dims)[0, :, 0].long()  # [input, output]
        width = int((matrix.abs() > 1).any(0).sum())
        column, guesses = torch.arange(width), []
        is_first = {False: column < width // 2, True: column % 2 == 0}
        partner = {False: (column + width // 2) % max(width, 1), True: column ^ 1}
        regrouped = torch.cat([torch.arange(0, size, 2), torch.arange(1, size, 2)])
        for interleaved, regroups in ((False, False), (True, False), (False, True)):
            factors = matrix[regrouped] if regroups else matrix
            sines = factors[partner[interleaved], column] * (1 - 2 * is_first[interleaved].long())
            columns = (torch.cat([factors[column, column], sines.abs()]) - 2).tolist()
            if width > 0 and 0 <= min(columns) <= max(columns) < count:
                sign = int(sines[0].sign())
                is_plain = sign > 0 and len(tables) == 2 and columns == list(range(count))
                dims = self._head_dims, self._table_dims
                guesses.append(
                    Layout(*dims, interleaved, regroups, () if is_plain else tuple(columns), sign)
                )
        return guesses

    def _numbered_tables(self) -> tuple[list[Tensor], int]:
        """They count from 2, in the order in which `Layout.columns` counts from 0."""
        dtype, _, width = self._tables[0]
        axes = 3 if self._table_dims[0] == "3" else 1
        shape = len(self._tables), axes, 1, 1, width * (2 if dtype.is_complex else 1)
        count = torch.Size(shape).numel()
        numbers = torch.arange(2, count + 2, dtype=torch.float32).view(shape)
        rows = numbers if axes == 3 else numbers.flatten(1)
        return [self._as_table(each.expand(self._table_shape())) for each in rows], count

    def _table_shape(self) -> list[int]:
        dtype, _, width = self._tables[0]
        return [
            *(_PROBE_SIZES[d] for d in self._table_dims),
            width * (2 if dtype.is_complex else 1),
        ]

    def _as_table(self, values: Tensor) -> Tensor:
        values = values.contiguous()
        is_complex = self._tables[0].dtype.is_complex
        return torch.view_as_complex(torch.unflatten(values, -1, (-1, 2))) if is_complex else values

    def _agrees(self, layout: Layout) -> bool:
        shape = [*(_PROBE_SIZES[letter] for letter in self._head_dims), self._heads[0].width]
        heads = [self._random(shape) for _ in self._heads]
        tables = [self._as_table(self._random(self._table_shape())) for _ in self._tables]
        pairs = zip(layout.rotate(heads, tables), self._function(heads, tables), strict=True)
        return all(torch.equal(ours, theirs) for ours, theirs in pairs)

    def _random(self, shape: Sequence[int]) -> Any:
        """float32 holds the products of these exactly."""
        return torch.randint(-999, 999, shape, generator=self._generator, dtype=torch.float32)
