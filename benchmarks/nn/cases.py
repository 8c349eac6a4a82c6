"""The cases of bench_nn.py: each workload at each of its shapes, in each dtype."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from common.records import Columns
from nn.workloads import DTYPE, WORKLOADS, Shape, Workload

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
# Powers of four, and an odd width about halfway between each pair.
WIDTHS = sorted([4**power for power in range(3, 10)] + [2 * 4**power + 1 for power in range(3, 9)])
SWEEP_ELEMENTS = 1 << 27
TINY_MATRIX = (96, 96)


@dataclasses.dataclass(frozen=True)
class Case:
    """Holds names instead of objects, so that it can be pickled for a worker process."""

    name: str
    shape: Shape
    dtype_name: str
    device: str

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.name]

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.dtype_name]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> Columns:
        return {"op": self.name, "shape": list(self.shape), "dtype": self.dtype_name}

    def make_inputs(self) -> list[Tensor]:
        with torch.device(self.device):
            inputs = self.workload.make_inputs(self.shape)
        return [x.to(self.dtype) if x.dtype == DTYPE else x for x in inputs]


def cases_of(
    names: Iterable[str], dtype_names: list[str], device: str, *, sweep: bool
) -> Iterator[Case]:
    """With `sweep`, the row ops run at every width of WIDTHS, and the other ops are skipped.

    The CPU is for dry runs, so there each op gets one tiny shape.
    """
    for name in names:
        workload = WORKLOADS[name]
        shapes = workload.shapes
        if sweep:
            widths = WIDTHS if workload.takes_any_width else []
            shapes = tuple((SWEEP_ELEMENTS // width, width) for width in widths)
        if device == "cpu":
            shapes = [(4,) * (len(shape) - 2) + TINY_MATRIX for shape in shapes[:1]]
        for dtype_name in dtype_names:
            if not workload.needs_16_bits or DTYPES[dtype_name].itemsize == 2:
                yield from (Case(name, shape, dtype_name, device) for shape in shapes)
