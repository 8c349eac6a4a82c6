"""What `patch` did."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(repr=False)
class Report:
    """Both tables go from a module's name in `named_modules()` to its class and a remark."""

    swapped: dict[str, str] = field(default_factory=dict)
    left_alone: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [f"hotops swapped {_modules(self.swapped)}", *_tally(self.swapped)]
        if self.left_alone:
            lines += [f"and left alone {_modules(self.left_alone)}", *_tally(self.left_alone)]
        return "\n".join(lines)


class TrainerReport(Report):
    """`models` has a report for each model, by the trainer's name for it.

    The two tables join those reports, with that name in front of each module's name.
    """

    def __init__(self, models: dict[str, Report]) -> None:
        super().__init__()
        self.models = models
        for model, report in models.items():
            self.swapped |= _inside(model, report.swapped)
            self.left_alone |= _inside(model, report.left_alone)

    def __repr__(self) -> str:
        return "\n".join(f"{model}: {report}" for model, report in self.models.items())


def _inside(parent: str, table: dict[str, str]) -> dict[str, str]:
    return {f"{parent}.{name}" if name else parent: remark for name, remark in table.items()}


def _modules(table: dict[str, str]) -> str:
    return f"{len(table)} module{'' if len(table) == 1 else 's'}"


def _tally(table: dict[str, str]) -> list[str]:
    return [f"{count:5} {remark}" for remark, count in Counter(table.values()).items()]
