"""What near_duplicates says about its result."""

from dataclasses import dataclass

from tabulate import tabulate


@dataclass(frozen=True)
class DuplicateReport:
    """`print` shows it as a table.

    Attributes:
        rows: The number of rows.
        threshold: The threshold that the representatives and the recall are for.
        removed: How many rows each threshold removes, from the loosest to the strictest.
        clusters: The number of clusters. With one, all pairs were compared.
        probes: In how many clusters each row was looked up, at `threshold`.
        recall_rows: How many rows were compared with all others to measure the recall.
        recall_pairs: How many near pairs that gave.
        recall: The share of those pairs that the search compares, or None if there were none.
    """

    rows: int
    threshold: float
    removed: dict[float, int]
    clusters: int
    probes: int
    recall_rows: int
    recall_pairs: int
    recall: float | None

    def __str__(self) -> str:
        lines = [
            [
                f"{value}{' (used)' if value == self.threshold else ''}",
                f"{removed:,}",
                f"{removed / max(1, self.rows):.2%}",
                f"{self.rows - removed:,}",
            ]
            for value, removed in self.removed.items()
        ]
        table = tabulate(
            lines,
            ["threshold", "removed", "share", "kept"],
            colalign=["left", "right", "right", "right"],
            disable_numparse=True,
        )
        return f"{table}\n\n{self._describe_search()}"

    def _describe_search(self) -> str:
        if self.probes == self.clusters:
            return f"All pairs of the {self.rows:,} rows were compared, so the recall is 100%."
        search = (
            f"{self.rows:,} rows, each looked up in {self.probes} of {self.clusters:,} clusters"
        )
        if self.recall_rows == 0:
            return f"{search}.\nThe recall was not measured."
        sample = f"brute force finds for {self.recall_rows:,} sampled rows"
        if self.recall is None:
            return f"{search}.\nThe recall is unknown: there are no pairs that {sample}."
        recall = f"{self.recall:.2%} of the {self.recall_pairs:,} pairs"
        return f"{search}.\nRecall: {recall} that {sample}."
