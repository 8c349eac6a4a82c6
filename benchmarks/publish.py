"""Fills the manual's marked places from the records in benchmarks/recorded, and draws their plots.

A place runs from `<!-- recorded: NAME -->` to `<!-- end -->`, and gets the tables of NAME.json.
"""

import argparse
import json
import re
import shutil
from pathlib import Path
from typing import Any

from nn_layout import by_measure, widths_as_markdown
from plot import plot_tables
from tables import Table, tables_of

ROOT = Path(__file__).parents[1]
RECORDED = ROOT / "benchmarks" / "recorded"
DOCS = ROOT / "docs"
PLACE = re.compile(r"<!-- recorded: (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def read_record(name: str) -> tuple[dict[str, Any], list[Table]]:
    record = json.loads((RECORDED / f"{name}.json").read_bytes())
    return record, tables_of(record)


def section(name: str) -> str:
    record, tables = read_record(name)
    machine = record["machine"]
    hardware = [machine.get("gpu"), f"{machine['cpu_count']} cores of {machine['cpu']}"]
    source = (
        f"From `{record['command']}`, on {' and '.join(filter(None, hardware))}, "
        f"with torch {machine['build']['torch']} ([plot](plots/{name}.png))."
    )
    if name == "nn_widths":
        bodies = [widths_as_markdown(tables)]
    else:
        bodies = [table.as_markdown() for table in (by_measure(tables) if name == "nn" else tables)]
    return "\n\n".join([f"<!-- recorded: {name} -->", source, *bodies, "<!-- end -->"])


def filled(page: str) -> str:
    return PLACE.sub(lambda place: section(place[1]), page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", nargs="*", type=Path, help="new JSON files to record first")
    for path in parser.parse_args().records:
        shutil.copy(path, RECORDED)
        plot_tables(path.stem, read_record(path.stem)[1], DOCS / "plots" / f"{path.stem}.png")
    placed = set()
    for page in DOCS.glob("*.md"):
        text = page.read_text("utf-8")
        page.write_text(filled(text), "utf-8")
        placed.update(PLACE.findall(text))
    for name in sorted({path.stem for path in RECORDED.glob("*.json")} - placed):
        print(f"No page has a place for {name}: add <!-- recorded: {name} --> and <!-- end -->")


if __name__ == "__main__":
    main()
