"""The metrics of bench_kmeans.py, and their summary for the manual."""

from common.records import OURS, Metric, Record
from common.tables import format_column, format_result, markdown

PEER = "faiss"
GPU_PEER = "flash-kmeans"

ERROR = Metric("error on the original vectors", "squared distance")
FIT = Metric("fit and label, with any encoding", "s")
ITERATION = Metric("one iteration of KMeans", "s")
MEAN_ITERATION = Metric("the mean of a fit's iterations", "ms")
WHOLE_FIT = Metric("a whole fit", "ms")
GPU_ERROR = Metric("error of the centres on a sample of the rows", "squared distance")


def summary(record: Record) -> list[str]:
    return [_quality(record), _iterations(record)]


def gpu_summary(record: Record) -> list[str]:
    rows = []
    for table in record[MEAN_ITERATION], record[WHOLE_FIT]:
        for row in table.rows:
            case, ms, errors = row.case, row.numbers, record[GPU_ERROR].row(**row.case).numbers
            work = (
                f"a fit of {case['iterations']} iterations"
                if "iterations" in case
                else "an iteration"
            )
            if case.get("separation"):
                work += f", groups {case['separation']} apart"
            rows.append(
                [
                    work,
                    *(case[name] for name in ("rows", "width", "clusters")),
                    *(
                        f"{format_result(ms[x])} ms" if x in ms else "fails"
                        for x in (OURS, GPU_PEER)
                    ),
                    f"{errors[GPU_PEER] / errors[OURS] - 1:+.1%}" if GPU_PEER in errors else None,
                ]
            )
    header = ["work", "rows", "width", "clusters", "KMeans", GPU_PEER, "its error, against ours"]
    return [markdown(header, rows)]


def _quality(record: Record) -> str:
    errors, times = record[ERROR], record[FIT]
    rows = []
    for data in errors.values("data"):
        first = times.row(data=data)
        shape, clusters = (format_column(first.case[name]) for name in ("shape", "clusters"))
        title = f"{data}, {shape}, k = {clusters}"
        rows.append([title, PEER, None, None, f"{format_result(first.numbers[PEER])} s"])
        for row in errors.where(data=data).rows:
            gap = row.numbers[OURS] / row.numbers[PEER] - 1
            seconds = format_result(times.row(**row.case).numbers[OURS])
            rows.append(["", row.case["method"], row.case["m"], f"{gap:+.1%}", f"{seconds} s"])
    return markdown(["data", "method", "m", "error, against faiss's", "time"], rows, labels=2)


def _iterations(record: Record) -> str:
    rows = (
        [*row.case.values(), *(f"{format_result(row.numbers[x])} s" for x in (OURS, PEER))]
        for row in record[ITERATION].rows
    )
    return markdown(["one iteration: rows", "width", "clusters", "KMeans", PEER], rows, labels=0)
