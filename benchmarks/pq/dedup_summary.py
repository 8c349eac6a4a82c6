"""The metrics of bench_dedup.py, and their summary for the manual."""

from common.records import OURS, Metric, Record
from common.tables import format_column, format_result, markdown

TIME = Metric("de-duplicating rows in host memory", "s")
MISSED = Metric("pairs of sampled rows that brute force finds and the search misses", "%")
REMOVED = Metric("rows removed", "%")


def summary(record: Record) -> list[str]:
    rows = []
    for timed in record[TIME].rows:
        data = timed.case["data"]
        removed, missed = (record[metric].row(data=data) for metric in (REMOVED, MISSED))
        rows.append(
            [
                f"{data}, {format_column(timed.case['shape'])}",
                timed.case["threshold"],
                f"{format_result(timed.numbers[OURS])} s",
                f"{removed.numbers[OURS]:.1f}%",
                f"{100 - missed.numbers[OURS]:.2f}% of {missed.case['pairs']:,} pairs",
            ]
        )
    return [markdown(["data", "cosine", "time", "rows removed", "recall"], rows)]
