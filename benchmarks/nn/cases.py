"""The cases of bench_nn.py: each workload at each of its shapes, in each dtype."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from nn.workloads import DTYPE, WORKLOADS, Shape, Workload

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
# Powers of four, and an odd width about halfway between each two.
WIDTHS = sorted([4**power for power in range(3, 10)] + [2 * 4**power + 1 for power in range(3, 9)])
SWEEP_ELEMENTS = 1 << 27


@dataclasses.dataclass(frozen=True)
class Case:
    """It holds names, so that it can be sent to another process."""

    name: str
    shape: Shape
    dtype_name: str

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
    def label(self) -> str:
        return f"{' × '.join(map(str, self.shape))}, {self.dtype_name}"

    def make_inputs(self) -> list[Tensor]:
        inputs = self.workload.make_inputs(self.shape)
        return [x.to(self.dtype) if x.dtype == DTYPE else x for x in inputs]


def cases_of(names: Iterable[str], dtype_names: list[str], *, sweep: bool) -> Iterator[Case]:
    """With `sweep`, the row ops run at every width of WIDTHS, and the others not at all."""
    for name in names:
        workload = WORKLOADS[name]
        shapes = workload.shapes
        if sweep:
            widths = WIDTHS if workload.takes_any_width else []
            shapes = tuple((SWEEP_ELEMENTS // width, width) for width in widths)
        for dtype_name in dtype_names:
            if not workload.needs_16_bits or DTYPES[dtype_name].itemsize == 2:
                yield from (Case(name, shape, dtype_name) for shape in shapes)
