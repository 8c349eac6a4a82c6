"""Compares hotops's figures in new results with the recorded ones, row by row."""

import argparse
import statistics
from pathlib import Path

from common.records import OURS, RECORDED, Metric, Record, RecordError, Table
from common.tables import describe, format_share, heading, markdown


def compare_table(old: Table, new: Table) -> str:
    """The rows that both have. The ratio is above 1 where the new figure is the worse one."""
    rows, ratios = [], []
    for row in new.rows:
        before = next((other for other in old.rows if other.case == row.case), None)
        if before is None or OURS not in row.results:
            continue
        then, now, ratio = before.numbers.get(OURS), row.numbers.get(OURS), None
        if then and now:
            ratio = then / now if new.is_rate else now / then
            ratios.append(ratio)
        shares = old.share_of_ceiling(before), new.share_of_ceiling(row)
        cells = then, row.results[OURS], ratio and f"{ratio:.3f}", *map(format_share, shares)
        rows.append([describe(row.case), *cells])
    if not rows:
        return f"{heading(new)}: no case to compare"
    text = markdown([heading(new), "old", "new", "ratio", "old % of ceiling", "new %"], rows)
    if ratios:
        text += (
            f"\n{len(ratios)} ratios from {min(ratios):.3f} to {max(ratios):.3f}, "
            f"geometric mean {statistics.geometric_mean(ratios):.3f}"
        )
    return text


def compare(old: Record, new: Record) -> str:
    paragraphs = [f"{new.name}: old on {old.device}, new on {new.device}. A ratio over 1 is worse."]
    for table in new.tables:
        if before := old.find(Metric(table.title, table.unit)):
            paragraphs.append(compare_table(before, table))
    return "\n\n".join(paragraphs) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="such as runs/benchmarks/nn.json")
    parser.add_argument(
        "--baseline", type=Path, default=RECORDED, help="another run's folder, to compare with"
    )
    arguments = parser.parse_args()
    try:
        for new in map(Record.read, arguments.results):
            print(compare(Record.read(arguments.baseline / f"{new.name}.json"), new))
    except RecordError as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main()
