"""The loader's figures, as the manual shows them."""

from common.records import OURS, Metric, Record
from common.tables import markdown

RATE = Metric("Batches delivered to the device", "M tokens/s")
WAIT = Metric("Time that the training thread spends fetching a batch, between steps", "µs")


def summary(record: Record) -> list[str]:
    rates, waits = record[RATE], record[WAIT]
    rows = (
        [
            f"{row.case['batch_size']} × {row.case['sequence_length']}",
            *map(row.results.get, rates.contenders),
            waits.row(**row.case).results[OURS],
        ]
        for row in rates.rows
    )
    return [markdown(["batch × length; M tokens/s", *rates.contenders, "hotops, µs a batch"], rows)]
