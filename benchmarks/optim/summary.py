"""The metrics of bench_optim.py, and their summary for the manual."""

from common.records import OURS, Metric, Record
from common.tables import markdown

PEER = "torch"
GPU_TIME = Metric("GPU time of a step", "ms")
HOST_TIME = Metric("host time of a step and zero_grad", "ms")


def summary(record: Record) -> list[str]:
    gpu, host = record[GPU_TIME], record[HOST_TIME]
    rows = []
    for row in gpu.rows:
        if row.case["clipping"]:
            share = gpu.share_of_ceiling(row)
            times = [each.results[x] for each in (row, host.row(**row.case)) for x in (OURS, PEER)]
            case = [row.case["model"], row.case["dtype"], row.case["tensors"]]
            rows.append([*case, *times, share and round(100 * share)])
    times = [f"{place} ms, {name}" for place in ("GPU", "host") for name in (OURS, PEER)]
    return [markdown(["model", "dtype", "tensors", *times, "% of memory bandwidth"], rows)]
