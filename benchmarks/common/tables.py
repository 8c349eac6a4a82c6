"""A benchmark's results, and their layout as text and as Markdown."""

import dataclasses
from collections.abc import Sequence
from typing import Any

OURS = "hotops"
CEILING = "ceiling"
LEAD = "× best peer"


@dataclasses.dataclass
class Row:
    """One case. A result is a number, or the reason why that contender has none."""

    case: str
    results: dict[str, float | str]

    @property
    def numbers(self) -> dict[str, float]:
        return {name: value for name, value in self.results.items() if not isinstance(value, str)}


@dataclasses.dataclass
class Table:
    """Cases that share a unit. A rate, such as "MB/s", is better when higher; all else lower."""

    title: str
    unit: str
    rows: list[Row] = dataclasses.field(default_factory=list)

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.results))

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    def advantage(self, row: Row, rivals: list[str]) -> float | None:
        """How many times better hotops is than the best of `rivals`."""
        theirs = [row.numbers[name] for name in rivals if name in row.numbers]
        ours = row.numbers.get(OURS)
        if not theirs or not ours:
            return None
        return ours / max(theirs) if self.is_rate else min(theirs) / ours

    @property
    def peers(self) -> list[str]:
        return [name for name in self.contenders if name != CEILING and not name.startswith(OURS)]

    def as_text(self) -> str:
        padded = [
            [(str.rjust if index else str.ljust)(cell, max(map(len, column))) for cell in column]
            for index, column in enumerate(self._columns())
        ]
        return "\n".join("  ".join(line) for line in zip(*padded, strict=True))

    def as_markdown(self) -> str:
        return markdown(list(zip(*self._columns(), strict=True)))

    def _columns(self) -> list[list[str]]:
        columns = [[f"{self.title}, {self.unit}", *(row.case for row in self.rows)]]
        for name in self.contenders:
            columns.append(
                [name, *(format_result(row.results.get(name, "-")) for row in self.rows)]
            )
        comparisons = ("of ceiling", [CEILING], ".0%"), (LEAD, self.peers, ".2f")
        for heading, rivals, form in comparisons:
            ratios = [self.advantage(row, rivals) for row in self.rows]
            if any(ratios):
                columns.append([heading, *(format(x, form) if x else "-" for x in ratios)])
        return columns


def variant(name: str) -> str:
    """The contender that is hotops run in another way, and so is no peer."""
    return f"{OURS}, {name}"


def markdown(lines: Sequence[Sequence[str]], *, labels: int = 1) -> str:
    """A table whose first line is its head, with numbers in all columns but the first `labels`."""
    head, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([head, "|" + "---|" * labels + "--:|" * (len(lines[0]) - labels), *body])


def tables_of(record: dict[str, Any]) -> list[Table]:
    """Those of a report's JSON."""
    return [
        Table(table["title"], table["unit"], [Row(**row) for row in table["rows"]])
        for table in record["tables"]
    ]


def format_result(result: float | str) -> str:
    if isinstance(result, str):
        return result.partition(":")[0]  # The JSON keeps the detail after the colon.
    return format(result, ".0f" if result >= 100 else ".1f" if result >= 10 else "#.3g")
