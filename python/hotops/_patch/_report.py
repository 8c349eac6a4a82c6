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


def _modules(table: dict[str, str]) -> str:
    return f"{len(table)} module{'' if len(table) == 1 else 's'}"


def _tally(table: dict[str, str]) -> list[str]:
    return [f"{count:5} {remark}" for remark, count in Counter(table.values()).items()]
