"""The results of one benchmark run, and their JSON file."""

import copy
import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

RECORDED = Path(__file__).parents[1] / "recorded"

OURS = "hotops"
# The time that the hardware needs at least. It is stored as if it were a contender.
CEILING = "ceiling"

# What was measured, as typed columns: {"op": "softmax", "shape": [2048, 4096], "dtype": "float16"}.
Columns = dict[str, str | int | float | list[int] | None]


class Metric(NamedTuple):
    """A rate, such as "MB/s", is better when higher. Every other unit is better when lower."""

    title: str
    unit: str


@dataclasses.dataclass
class Failure:
    """Why a contender has no number: it is "missing", "unsupported" or "wrong", or it "fails"."""

    kind: str
    detail: str = ""

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        kind = "missing" if isinstance(error, ModuleNotFoundError) else "fails"
        return cls(kind, f"{error!r:.500}")


# By contender: hotops, its variants ("hotops-compiled"), the peers and the ceiling.
Results = dict[str, float | Failure]


class RecordError(Exception):
    """A file is no record, or a record lacks a row that was asked for."""


@dataclasses.dataclass
class Row:
    case: Columns
    results: Results

    @property
    def numbers(self) -> dict[str, float]:
        return {name: x for name, x in self.results.items() if not isinstance(x, Failure)}


@dataclasses.dataclass
class Table:
    """The rows of one metric. `peers` names the contenders that are other libraries."""

    title: str
    unit: str
    peers: list[str]
    rows: list[Row]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.case))

    @property
    def contenders(self) -> list[str]:
        names = dict.fromkeys(name for row in self.rows for name in row.results)
        return sorted(names, key=lambda name: name == CEILING)

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    def where(self, **columns: object) -> "Table":
        """The rows that have these values. There must be at least one."""
        rows = [row for row in self.rows if all(row.case.get(k) == v for k, v in columns.items())]
        if not rows:
            raise RecordError(f'the table "{self.title}" has no row with {columns}')
        return dataclasses.replace(self, rows=rows)

    def row(self, **columns: object) -> Row:
        """The first row that has these values."""
        return self.where(**columns).rows[0]

    def values(self, column: str) -> list[Any]:
        """The column's distinct values, in order."""
        return list(dict.fromkeys(row.case[column] for row in self.rows))

    def update(self, new: "Table") -> None:
        self.peers = list(dict.fromkeys([*self.peers, *new.peers]))
        for row in new.rows:
            if old := next((other for other in self.rows if other.case == row.case), None):
                old.results |= row.results
            else:
                self.rows.append(row)

    def speedup(self, row: Row) -> float | None:
        """How many times better hotops is than the best peer."""
        return self._ratio(row, self.peers)

    def share_of_ceiling(self, row: Row) -> float | None:
        return self._ratio(row, [CEILING])

    def _ratio(self, row: Row, others: list[str]) -> float | None:
        theirs = [row.numbers[name] for name in others if name in row.numbers]
        ours = row.numbers.get(OURS)
        if not theirs or not ours:
            return None
        return ours / max(theirs) if self.is_rate else min(theirs) / ours


@dataclasses.dataclass
class Record:
    name: str
    command: str
    machine: dict[str, Any]
    tables: list[Table] = dataclasses.field(default_factory=list)
    # The sections that failed or were interrupted.
    unfinished: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Record":
        try:
            record = cls(**json.loads(path.read_bytes()))
            record.tables = [_table(**table) for table in record.tables]
        except (OSError, ValueError, TypeError) as error:
            raise RecordError(f"cannot read {path} as a benchmark's record: {error}") from error
        return record

    def updated_with(self, new: "Record") -> "Record":
        """The figures of both, with the new one wherever both have a figure."""
        setups = [f"{x.device} with torch {x.machine['build']['torch']}" for x in (self, new)]
        if setups[0] != setups[1]:
            raise RecordError(f"{self.name} was recorded on {setups[0]}, not on {setups[1]}")
        commands = [x for x in self.command.split(" && ") if x != new.command]
        machine = new.machine | {"packages": self.machine["packages"] | new.machine["packages"]}
        merged = dataclasses.replace(
            new,
            command=" && ".join([*commands, new.command]),
            machine=machine,
            tables=copy.deepcopy(self.tables),
        )
        for table in copy.deepcopy(new.tables):
            if old := merged.find(Metric(table.title, table.unit)):
                old.update(table)
            else:
                merged.tables.append(table)
        return merged

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1, ensure_ascii=False) + "\n"

    @property
    def device(self) -> str:
        """The name of the GPU, or of the CPU if the run used no GPU."""
        return self.machine.get("gpu", self.machine["cpu"])

    def find(self, metric: Metric) -> Table | None:
        return next((table for table in self.tables if (table.title, table.unit) == metric), None)

    def __getitem__(self, metric: Metric) -> Table:
        if table := self.find(metric):
            return table
        raise RecordError(f'the record has no table "{metric.title}"')


def _table(rows: list[dict[str, Any]], **fields: Any) -> Table:
    return Table(rows=[_row(**row) for row in rows], **fields)


def _row(case: Columns, results: dict[str, Any]) -> Row:
    return Row(case, {k: Failure(**v) if isinstance(v, dict) else v for k, v in results.items()})
