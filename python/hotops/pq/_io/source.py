"""An input table, whether an array, a tensor or a source of chunks, read in slices."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotops.pq._frames import Names, check_names, column_names
from hotops.pq._io.join import HOST_JOINING, Joining, Reading, joined
from hotops.pq._padding import Padding
from hotops.pq._rescaling import check_fits_float64

Array: TypeAlias = Tensor | NDArray[Any]
Data: TypeAlias = Array | Iterable[Any] | Callable[[], Iterable[Any]]
OnFrame: TypeAlias = Callable[[object], None] | None

_KERNEL_DTYPES = (
    torch.uint8,
    torch.int16,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
)
_WIDENED_DTYPES = {torch.bool: torch.uint8, torch.int8: torch.int16}
_COUNTING_ROWS = 1 << 18


class UnusableRowError(ValueError):
    """Keeps the row's number apart, for a caller that knows which file the row is from."""

    def __init__(self, row: int, content: str, table: str = "X") -> None:
        super().__init__(row, content, table)
        self.table = table
        self.row = row
        self.content = content

    def __str__(self) -> str:
        return f"row {self.row} of {self.table} holds {self.content}"


class Source:
    """Rows of numbers. `count` is None until chunks that are not in a list have been read once.

    Slices have `given_width` columns. A Stream's chunks have `width`, which includes any padding.
    `on_frame` is called with each data frame that is read.
    """

    def __init__(self, name: str, data: Data, *, rereads: bool, on_frame: OnFrame = None) -> None:
        self.name = name
        self.column_names: Names | None = None
        self._on_frame = on_frame
        self.count: int | None = None
        if isinstance(data, str | bytes | os.PathLike):
            raise TypeError(
                f"expected {name} to be an array, but got the path {data!r}: "
                "open it with numpy.load(path, mmap_mode='r')"
            )
        self.is_one_table = _is_one_table(data)
        self.is_dense_float32 = False  # whether the slices are contiguous float32 views
        if self.is_one_table:
            table = self._checked_table(data)
            self._open: Callable[[], Iterable[Any]] = lambda: [table]
            self.count = len(table)
            self.is_dense_float32 = is_dense_float32(table)
        elif isinstance(data, Iterator) and rereads:
            raise TypeError(
                f"fitting reads {name} many times, but got a one-shot iterator: "
                "pass a list of chunks, or a function that returns a new iterator"
            )
        elif isinstance(data, Iterable):
            self._open = lambda: data
        elif callable(data):
            self._open = data
        else:
            raise TypeError(
                f"expected {name} to be an array, a tensor or a source of chunks, "
                f"but got {type(data).__name__}"
            )

        reading = Reading.of(self._open())
        if not reading.ahead:
            raise ValueError(f"expected {name} to give at least one chunk, but it gave none")
        first = self._checked_table(reading.ahead[0])
        self._started: Reading | None = reading._replace(ahead=[first])
        if isinstance(data, list | tuple) and not self.is_one_table:
            with contextlib.suppress(TypeError):  # A bad chunk gets its error when it is read.
                self.count = sum(map(len, data))
        no_rows = _as_tensor(first[:0])
        self.given_width: int = first.shape[1]
        self.padding: Padding | None = None
        self.device = no_rows.device
        self.is_numpy = not isinstance(first, Tensor)
        self.first_dtype = no_rows.dtype
        self.dtypes = {no_rows.dtype}  # of the chunks read so far

    @property
    def width(self) -> int:
        return self.given_width if self.padding is None else self.padding.padded_width

    @property
    def row_bytes(self) -> int:
        return self.width * self.kernel_dtype(self.first_dtype).itemsize

    @property
    def holds_integers(self) -> bool:
        return not any(dtype.is_floating_point for dtype in self.dtypes)

    def count_rows(self) -> int:
        """The row count. If it isn't known yet, this reads the source."""
        if self.count is None:
            return sum(len(rows) for _, rows in self.slices(_COUNTING_ROWS))
        return self.count

    def slices(
        self, most_rows: int, joining: Joining = HOST_JOINING
    ) -> Iterator[tuple[int, Tensor]]:
        """Each slice with the index of its first row. A slice is valid until the next is read."""
        reading, self._started = self._started or Reading.of(self._open()), None
        chunks: Iterable[Array]
        if self.is_one_table:
            chunks = reading.ahead
        else:
            chunks = joined(reading, self._checked_chunk, most_rows, self.count, joining)
        first_row = 0
        for chunk in chunks:
            if self.count is not None and first_row + len(chunk) > self.count:
                raise self._changed("more")
            for start in range(0, len(chunk), most_rows):
                given = chunk[start : start + most_rows]
                if isinstance(given, np.ndarray):
                    check_fits_float64(self.name, given)
                rows = _as_tensor(given)
                self._inspect(first_row + start, rows)
                yield first_row + start, rows
            first_row += len(chunk)
        if self.count not in (None, first_row):
            raise self._changed(str(first_row))
        self.count = first_row

    def kernel_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which the kernels read a slice of `dtype`."""
        return row_dtype(dtype)

    def _checked_chunk(self, values: Any, first_row: int) -> Array:
        chunk = self._checked_table(values)
        if chunk.shape[1] != self.given_width:
            raise ValueError(
                f"expected every chunk of {self.name} to have {self.given_width} columns, "
                f"but the one at row {first_row} has {chunk.shape[1]}"
            )
        return chunk

    def _inspect(self, first_row: int, rows: Tensor) -> None:
        self.dtypes.add(rows.dtype)

    def _changed(self, now: str) -> ValueError:
        return ValueError(
            f"expected {self.name} to give the same rows each time that it is read, "
            f"but it gave {self.count} rows and then {now}"
        )

    def _checked_table(self, values: Any) -> Array:
        table = values.detach() if isinstance(values, Tensor) else _as_array(values)
        if isinstance(table, Tensor):
            usable = table.layout == torch.strided and not table.is_complex()
        else:
            usable = table.dtype.kind in "biuf"
        if not usable:
            is_sparse = hasattr(values, "toarray")
            content = ", which is sparse: call its toarray()" if is_sparse else f" of {table.dtype}"
            raise TypeError(
                f"expected {self.name} to be a dense array of real numbers, "
                f"but got {type(values).__name__}{content}"
            )
        if table.ndim != 2 or table.shape[1] == 0:
            raise ValueError(
                f"expected {self.name}, or each of its chunks, to have the shape [rows, columns], "
                f"but got {list(table.shape)}"
            )
        if hasattr(values, "columns"):
            self._inspect_frame(values, np.asarray(table))
        return table

    def _inspect_frame(self, frame: Any, table: NDArray[Any]) -> None:
        if table.dtype == np.float64:
            _check_integer_columns(self.name, frame, table)
        names = column_names(frame)
        check_names(f"every chunk of {self.name}", names, self.column_names, "the others")
        self.column_names = self.column_names or names
        if self._on_frame is not None:
            self._on_frame(frame)


class CodeSource(Source):
    """Rows of m codes below k, checked before they reach a kernel's device assertion."""

    def __init__(
        self, data: Data, m: int, k: int, *, rereads: bool, on_frame: OnFrame = None
    ) -> None:
        super().__init__("codes", data, rereads=rereads, on_frame=on_frame)
        self._k = k
        if self.width != m:
            raise ValueError(
                f"expected codes with the encoder's m = {m} columns, but got {self.width}"
            )

    def kernel_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.uint8

    def _inspect(self, first_row: int, rows: Tensor) -> None:
        if rows.is_floating_point():
            raise TypeError(f"expected codes to hold integers, but got {rows.dtype}")
        if rows.dtype == torch.uint8 and self._k == 256:
            return
        # torch has no reductions for the wider unsigned types.
        values = rows if rows.dtype == torch.uint8 or rows.dtype.is_signed else rows.long()
        low, high = torch.aminmax(values)
        if int(low) < 0 or int(high) >= self._k:
            values = values.long()
            row, column = ((values < 0) | (values >= self._k)).nonzero()[0].tolist()
            raise ValueError(
                f"expected codes from 0 to {self._k - 1}, "
                f"but row {first_row + row} holds {rows[row, column].item()}"
            )


def is_dense_float32(table: Array) -> bool:
    if isinstance(table, Tensor):
        return table.dtype == torch.float32 and table.is_contiguous()
    return table.dtype == np.float32 and table.flags.c_contiguous and table.flags.aligned


def row_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in _KERNEL_DTYPES else _WIDENED_DTYPES.get(dtype, torch.float32)


def _check_integer_columns(name: str, frame: Any, table: NDArray[np.float64]) -> None:
    """A data frame with both integers and floats becomes float64, which rounds beyond 2^53."""
    for label, column in zip(frame.columns, table.T, strict=True):
        if not (np.abs(column) >= 2.0**53).any():
            continue
        # Merging a few close values is harmless, as it is in float32.
        if len(np.unique(column)) < 0.9 * len(np.unique(np.asarray(frame[label]))):
            raise ValueError(
                f"float64 would merge distinct rows: column {label!r} of {name} has integers "
                "beyond 2^53 that lie close together. Subtract that column's offset"
            )


def _is_one_table(data: object) -> bool:
    if isinstance(data, list | tuple):
        return not data or (data[0].ndim if hasattr(data[0], "ndim") else np.ndim(data[0])) < 2
    return hasattr(data, "__array__") or hasattr(data, "toarray")


def _as_array(values: Any) -> NDArray[Any]:
    """NumPy makes objects of a data frame with nullable columns, or booleans beside numbers."""
    table = np.asarray(values)
    if table.dtype == object and hasattr(values, "columns") and hasattr(values, "items"):
        columns = [np.asarray(column) for _, column in values.items()]
        if columns and all(column.dtype.kind in "biuf" for column in columns):
            return np.column_stack(columns)
    return table


def _as_tensor(rows: Array) -> Tensor:
    """Shares the array's memory wherever torch can."""
    if isinstance(rows, Tensor):
        return rows
    native = np.dtype(f"{rows.dtype.kind}{min(rows.itemsize, 8)}")
    whole_steps = all(step >= 0 and step % rows.itemsize == 0 for step in rows.strides)
    if rows.dtype != native or not whole_steps or not rows.flags.aligned:
        rows = np.array(rows, dtype=native, order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(rows.view(native))
