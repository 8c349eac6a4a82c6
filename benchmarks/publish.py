"""Fills the manual's marked places from the records in benchmarks/recorded, and draws their plots.

A place runs from `<!-- recorded: NAME -->` to `<!-- end -->`, and gets the tables of NAME.json.
The long records can also stand in parts, with prose between: `NAME/source`, and each `NAME/PART`
of their layout.
"""

import argparse
import json
import re
import shutil
from pathlib import Path
from typing import Any

import pq.summary
import tokenizer.summary
from common.plots import plot_tables
from common.tables import Table, tables_of
from nn.summary import by_measure, widths_as_markdown

ROOT = Path(__file__).parents[1]
RECORDED = ROOT / "benchmarks" / "recorded"
DOCS = ROOT / "docs"
PLACE = re.compile(r"<!-- recorded: ([\w/]+) -->\n.*?<!-- end -->", re.DOTALL)
LAYOUTS = {"pq": pq.summary.parts, "tokenizer": tokenizer.summary.parts}
# Their sources also give the peers' versions.
WITH_VERSIONS = "pq", "tokenizer", "bpe_training"


def read_record(name: str) -> tuple[dict[str, Any], list[Table]]:
    record = json.loads((RECORDED / f"{name}.json").read_bytes())
    return record, tables_of(record)


def source(name: str, record: dict[str, Any], tables: list[Table]) -> str:
    machine = record["machine"]
    hardware = [machine.get("gpu"), f"{machine['cpu_count']} cores of {machine['cpu']}"]
    peers = tuple(peer for table in tables for peer in table.peers if name in WITH_VERSIONS)
    software = [f"torch {machine['build']['torch']}"]
    software += (
        " ".join(package) for package in machine["peers"].items() if package[0].startswith(peers)
    )
    return (
        f"From `{record['command']}`, on {' and '.join(filter(None, hardware))}, "
        f"with {', '.join(software)} ([plot](plots/{name}.png))."
    )


def parts(name: str) -> dict[str, str]:
    record, tables = read_record(name)
    if name in LAYOUTS:
        bodies = LAYOUTS[name](tables)
    elif name == "nn_widths":
        bodies = {"tables": widths_as_markdown(tables)}
    else:
        shown = by_measure(tables) if name == "nn" else tables
        bodies = {"tables": "\n\n".join(table.as_markdown() for table in shown)}
    return {"source": source(name, record, tables), **bodies}


def section(place: str) -> str:
    name, _, part = place.partition("/")
    texts = parts(name)
    if part and part not in texts:
        raise SystemExit(f"{name}.json has no part {part}, only {', '.join(texts)}")
    bodies = [texts[part]] if part else texts.values()
    return "\n\n".join([f"<!-- recorded: {place} -->", *bodies, "<!-- end -->"])


def wanted_places(placed: list[str]) -> list[str]:
    """Each record once: whole, or in all of its parts if the manual has any of them."""
    wanted = []
    for name in sorted(path.stem for path in RECORDED.glob("*.json")):
        is_split = any(place.startswith(f"{name}/") for place in placed)
        wanted += [f"{name}/{part}" for part in parts(name)] if is_split else [name]
    return wanted


def filled(page: str) -> str:
    return PLACE.sub(lambda place: section(place[1]), page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", nargs="*", type=Path, help="new JSON files to record first")
    for path in parser.parse_args().records:
        shutil.copy(path, RECORDED)
        record, tables = read_record(path.stem)
        plot_tables(path.stem, tables, DOCS / "plots" / f"{path.stem}.png")
        if unfinished := record.get("unfinished"):
            print(f"{path.name} is incomplete. Unfinished: {'; '.join(unfinished)}")
    placed = []
    for page in DOCS.glob("*.md"):
        text = page.read_text("utf-8")
        page.write_text(filled(text), "utf-8")
        placed += PLACE.findall(text)
    for name in wanted_places(placed):
        if name not in placed:
            print(f"No page has a place for {name}: add <!-- recorded: {name} --> and <!-- end -->")


if __name__ == "__main__":
    main()
