"""Data frames: the names of their columns on the way in, and pandas or polars on the way out."""

import itertools
from collections.abc import Iterable
from typing import Any, TypeAlias

from numpy.typing import NDArray
from torch import Tensor

Names: TypeAlias = tuple[str, ...]

CONTAINERS = ("default", "pandas", "polars")


def column_names(table: object) -> Names | None:
    """As in scikit-learn, only strings count as names."""
    names = tuple(getattr(table, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def check_names(table: str, names: Names | None, expected: Names | None, origin: str) -> None:
    """A table without names is taken to have its columns in the right order."""
    if names is None or expected is None or names == expected:
        return
    pairs = enumerate(itertools.zip_longest(names, expected))
    column, (given, wanted) = next((i, pair) for i, pair in pairs if pair[0] != pair[1])
    raise ValueError(
        f"expected {table} to have the columns of {origin}, in the same order, "
        f"but column {column} is {'missing' if given is None else repr(given)}"
        + ("" if wanted is None else f" in place of {wanted!r}")
    )


class FrameOutput:
    """Turns a result into a data frame. One of pandas gets the index of the input's frames."""

    def __init__(self, container: str, names: Iterable[str]) -> None:
        self._container = container
        self._names = list(names)
        self._indexes: list[Any] = []

    def note(self, chunk: object) -> None:
        if self._container == "pandas":
            import pandas

            if isinstance(chunk, pandas.DataFrame):
                self._indexes.append(chunk.index)

    def finish(self, result: Tensor | NDArray[Any]) -> Any:
        values = result.numpy(force=True) if isinstance(result, Tensor) else result
        if self._container == "polars":
            import polars

            return polars.DataFrame(values, schema=self._names, orient="row")
        import pandas

        index = None
        if self._indexes and sum(map(len, self._indexes)) == len(values):
            index = self._indexes[0].append(self._indexes[1:])
        return pandas.DataFrame(values, index, self._names, copy=False)
