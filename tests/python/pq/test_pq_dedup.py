"""near_duplicates against brute force."""

import dedup_oracle as oracle
import numpy as np
import pytest
import torch
from dedup_oracle import families, planted
from pq_samples import assert_same

import raw_calls
from hotops.pq import near_duplicates
from hotops.pq._dedup import recall, tiles

SMALL_BUDGET = 60_000


@pytest.fixture
def measured_pairs(monkeypatch):
    """Counts the near pairs that the index returns, which is what a flood makes slow."""
    counts, within = [], tiles.within

    def counting(*arguments):
        found = within(*arguments)
        counts.append(len(found.distances))
        return found

    for module in (tiles, recall):
        monkeypatch.setattr(module, "within", counting)
    return counts


@pytest.mark.parametrize("seed", range(24))
def test_probing_all_clusters_equals_brute_force(device, seed):
    rng = raw_calls.seeded(seed)
    count = rng.choice([30, 150, 400])
    if metric := rng.choice(["cosine", None]):
        rows, values = families(count, rng.choice([8, 33]), seed), [0.85, 0.95, 0.99, 0.999, 1.0]
    else:  # A small grid is full of chains, copies and distances that equal the threshold.
        rows, values = torch.randint(7, (count, rng.choice([1, 3]))).numpy(), [3.0, 2.0, 1.0, 0.0]
    metric, threshold, clusters = metric or "l2", rng.choice(values), rng.choice([1, 2, 5])
    chosen, report = near_duplicates(
        rows,
        threshold,
        metric=metric,
        clusters=clusters,
        probes=clusters,
        return_report=True,
        other_thresholds=values,
        device=device,
        memory_budget=rng.choice([None, 200_000]),
    )
    expected = {value: oracle.representatives(rows, value, metric) for value in values}
    assert_same(chosen, expected[threshold])
    assert list(report.removed.items()) == [(x, oracle.removed(expected[x])) for x in values]
    others = oracle.near_pairs(rows, threshold, metric).sum(1) - 1
    assert report.recall_pairs == others.clip(max=100).sum()
    assert report.recall == (1 if others.any() else None)


@pytest.mark.parametrize(("metric", "threshold"), [("cosine", 0.97), ("l2", 60)])
def test_one_probe_misses_pairs_but_removes_no_row_wrongly(device, metric, threshold):
    rows = families()
    chosen = near_duplicates(rows, threshold, metric=metric, clusters=60, probes=1, device=device)
    assert oracle.removed(chosen) < oracle.removed(oracle.representatives(rows, threshold, metric))
    assert (chosen <= np.arange(len(rows))).all()
    assert_same(chosen[chosen], chosen)
    assert oracle.near_pairs(rows, threshold, metric)[np.arange(len(rows)), chosen].all()
    _, first, kinds = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    assert_same(chosen, chosen[first[kinds]])


@pytest.mark.parametrize(("metric", "threshold"), [("cosine", 0.98), ("l2", 40)])
def test_the_result_does_not_depend_on_how_it_is_computed(device, metric, threshold):
    rows = np.concatenate([families(300), families(4).repeat(50, 0) + families(200) // 50])
    options = {"metric": metric, "clusters": 12, "return_report": True, "recall_rows": 50}
    expected, report = near_duplicates(rows, threshold, device="cpu", **options)
    threads = torch.get_num_threads()
    try:
        for count, run in [(1, {"memory_budget": 100_000}), (3, {"batch_size": 37})]:
            torch.set_num_threads(count)
            result = near_duplicates(rows, threshold, device=device, **options, **run)
            assert_same(result[0], expected)
            assert result[1] == report
    finally:
        torch.set_num_threads(threads)


def test_each_threshold_is_counted_as_by_a_run_of_its_own(device):
    flood = families(1, 16, seed=1) + np.random.default_rng(0).normal(0, 6, (600, 16))
    rows = np.concatenate([families(1200), flood])
    options = {"clusters": 100, "return_report": True, "recall_rows": 0, "device": device}
    chosen, report = near_duplicates(rows, 0.98, other_thresholds=[0.95, 0.999], **options)
    alone = {x: near_duplicates(rows, x, other_thresholds=[], **options) for x in report.removed}
    assert len({report.probes for _, report in alone.values()}) > 1
    assert report.removed == {x: oracle.removed(result[0]) for x, result in alone.items()}
    assert_same(chosen, alone[0.98][0])


@pytest.mark.parametrize("clusters", [1, 10])
def test_a_chain_does_not_collapse(device, clusters):
    line = np.arange(1000)[:, None]
    chosen = near_duplicates(line, 2, metric="l2", clusters=clusters, device=device)
    assert_same(chosen, np.arange(1000) // 3 * 3)


@pytest.mark.parametrize("noise", [0, 0.001, 0.12])
@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_floods_keep_one_row_each_at_a_linear_cost(device, measured_pairs, noise, order):
    """With the most noise, the default stricter thresholds keep nearly all rows."""
    random = np.random.default_rng(0)
    kinds = np.repeat([0, 1, 2], [15_000, 4000, 2000])
    kinds = kinds if order == "sorted" else random.permutation(kinds)
    rows = random.choice([-1, 1], (3, 64))[kinds] + random.normal(0, noise, (len(kinds), 64))
    chosen, report = near_duplicates(rows, 0.95, return_report=True, recall_rows=50, device=device)
    assert_same(chosen, np.unique(kinds, return_index=True)[1][kinds])
    assert report.recall == 1
    assert sum(measured_pairs) < 500 * len(rows)


def test_a_cluster_larger_than_the_budget_is_streamed(device):
    rows = families(500, 32)
    assert rows.nbytes > SMALL_BUDGET
    chosen = near_duplicates(rows, 0.98, memory_budget=SMALL_BUDGET, device=device)
    assert_same(chosen, oracle.representatives(rows, 0.98))


@pytest.mark.parametrize(("metric", "threshold"), [("cosine", 0.95), ("l2", 0.1**0.5)])
def test_the_defaults_find_99_percent_of_pairs_at_the_threshold(device, metric, threshold):
    rows = planted(24_000, 96, 0.9501)
    chosen, report = near_duplicates(
        rows, threshold, metric=metric, return_report=True, other_thresholds=[], device=device
    )
    assert report.probes < report.clusters / 10
    assert (chosen[12_000:] == np.arange(12_000)).mean() >= 0.99
    assert report.recall_pairs == 2000


def test_the_recall_is_the_share_of_pairs_found(device):
    rows = planted(1000, 64, 0.96)
    chosen, report = near_duplicates(
        rows, 0.95, clusters=50, probes=1, return_report=True, device=device
    )
    assert (report.recall_rows, report.recall_pairs) == (1000, 1000)
    assert report.recall == oracle.removed(chosen) / 500 < 0.99
    assert f"Recall: {report.recall:.2%} of the 1,000 pairs" in str(report)


def test_threshold_one_finds_copies_of_any_length(device):
    rows = np.random.default_rng(0).standard_normal((200, 50))
    nearly = rows + 1e-4 * rows[::-1]
    table = np.concatenate([rows, rows, 3 * rows, rows * 1e-200, nearly, -rows])
    chosen = near_duplicates(table, 1, clusters=9, device=device)
    assert_same(chosen, np.concatenate([np.tile(np.arange(200), 4), np.arange(800, 1200)]))


@pytest.mark.parametrize("options", [{}, {"clusters": 3, "probes": 3, "memory_budget": 100_000}])
def test_zero_rows_are_copies_of_each_other_only(device, options):
    rows = families(600)
    is_zero = np.arange(600) % 7 == 3
    rows[is_zero] = 0
    (others,) = np.nonzero(~is_zero)
    expected = np.full(600, 3)
    expected[others] = others[oracle.representatives(rows[others], 0.98)]
    chosen, report = near_duplicates(rows, 0.98, return_report=True, device=device, **options)
    assert_same(chosen, expected)
    assert report.removed[0.98] == oracle.removed(expected)


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("count", [0, 1, 5])
def test_few_rows_that_are_all_zero(device, metric, count):
    rows = np.zeros((count, 3))
    chosen, report = near_duplicates(rows, 0.5, metric=metric, return_report=True, device=device)
    assert_same(chosen, np.zeros(count, np.int64))
    assert f"All pairs of the {count} rows" in str(report)


@pytest.mark.parametrize(("offset", "unit"), [(2**40, 1), (0, 2.0**-200), (0, 2.0**200)])
def test_distances_that_float32_cannot_hold(device, offset, unit):
    rows = families(200).astype(np.float64)
    chosen = near_duplicates(
        rows * unit + offset, 30 * unit, metric="l2", clusters=3, probes=3, device=device
    )
    assert_same(chosen, oracle.representatives(rows, 30, "l2"))


def reusing_a_buffer(rows):
    buffer = np.empty_like(rows[:50])
    for part in np.split(rows, len(rows) // 50):
        buffer[:] = part
        yield buffer


def as_memmap(rows, folder):
    np.save(folder / "rows.npy", rows)
    return np.load(folder / "rows.npy", mmap_mode="r")


SOURCES = {
    **{
        dtype: lambda rows, _, dtype=dtype: rows.astype(dtype)
        for dtype in ["uint8", "int8", "uint16", "int64", "float16", ">f4", "float64"]
    },
    "Fortran order": lambda rows, _: np.asfortranarray(rows),
    "reversed columns": lambda rows, _: rows[:, ::-1],
    "memmap": as_memmap,
    "lists of numbers": lambda rows, _: rows.tolist(),
    "mixed chunks": lambda rows, _: [rows[:0], rows[:7].astype("u1"), rows[7:200], rows[200:]],
    "function": lambda rows, _: lambda: reusing_a_buffer(rows),
}


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("budget", [None, SMALL_BUDGET])
def test_every_kind_of_source(device, kind, budget, tmp_path):
    rows = families(250)
    metric, threshold = ("l2", 30) if len(kind) % 2 else ("cosine", 0.98)
    options = {"clusters": 2, "probes": 2, "memory_budget": budget, "device": device}
    chosen = near_duplicates(SOURCES[kind](rows, tmp_path), threshold, metric=metric, **options)
    assert isinstance(chosen, np.ndarray)
    assert_same(chosen, oracle.representatives(rows, threshold, metric))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("budget", [None, SMALL_BUDGET])
def test_a_tensor_gives_a_tensor_on_its_device(device, dtype, budget):
    rows = torch.from_numpy(families(250)).to(device, dtype).requires_grad_()
    with torch.autocast(device):
        chosen = near_duplicates(rows, 0.98, clusters=2, probes=2, memory_budget=budget)
    assert chosen.device == rows.device
    assert_same(chosen, oracle.representatives(families(250), 0.98))
    assert_same(rows.detach().float(), families(250))


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_bad_value_names_its_row(device, metric, value):
    rows = families(200)
    rows[123, 4] = value
    with pytest.raises(ValueError, match="row 123 of X holds NaN"):
        near_duplicates(rows, 0.9, metric=metric, batch_size=50, device=device)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"threshold": 95}, ValueError, "a cosine similarity, to be from 0 to 1, but got 95"),
        ({"threshold": np.nan}, ValueError, "from 0 to 1"),
        ({"threshold": "0.9"}, TypeError, "threshold to be a number"),
        ({"threshold": -1, "metric": "l2"}, ValueError, "distance of 0 or more"),
        ({"metric": "dot"}, ValueError, "metric to be one of"),
        ({"clusters": 31}, ValueError, "as many clusters as the 30 rows"),
        ({"X": np.eye(30, 4), "clusters": 5}, ValueError, "the 4 rows that aren't all zeros"),
        ({"clusters": 3, "probes": 4}, ValueError, "probes to be from 1 to 3"),
        ({"other_thresholds": [0.99]}, ValueError, "no effect without return_report"),
        ({"recall_rows": 5}, ValueError, "no effect without return_report"),
        ({"other_thresholds": 0.9, "return_report": True}, TypeError, "a list of numbers"),
        ({"other_thresholds": np.linspace(0, 1, 40), "return_report": True}, ValueError, "most 30"),
        ({"memory_budget": 100}, ValueError, "memory_budget of 100 bytes is too small"),
        ({"X": iter([families(30)])}, TypeError, "one-shot iterator"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        near_duplicates(**{"X": families(30), "threshold": 0.9} | options)


def test_variations_of_resolving():
    arguments = {
        "earlier": torch.tensor([0, 1, 2]),
        "later": torch.tensor([1, 2, 3]),
        "masks": torch.tensor([1, 3, 3], dtype=torch.int32),
        "alive": torch.full((4,), 3, dtype=torch.int32),
        "undecided": torch.tensor([0, 0, 1, 0], dtype=torch.int32),
        "representatives": torch.arange(4),
        "main_mask": 1,
    }
    resolve = torch.ops.hotops._pq_resolve_pairs
    assert "later spread" in raw_calls.check_variations(resolve, arguments)
    for later in ([1, 2, 4], [1, 1, 3]):
        with pytest.raises(ValueError, match="earlier < later < 4"):
            resolve(**arguments | {"later": torch.tensor(later)})
    assert resolve(**arguments).tolist() == [0, 0, 1]
    assert arguments["alive"].tolist() == [3, 2, 1, 3]
    assert arguments["representatives"].tolist() == [0, 0, 2, 3]


@pytest.mark.parametrize("shape", [(0, 1), (7, 3), (400_000, 3)])
def test_visits_are_sorted_by_label(shape):
    labels = np.random.default_rng(0).choice(np.uint16([0, 3, 4, 2**16 - 1]), shape)
    arguments = {"labels": torch.from_numpy(labels), "visits": torch.empty(labels.size).long()}
    ends = torch.ops.hotops._pq_sort_visits(**arguments)
    rows, probes = np.divmod(labels.ravel().argsort(kind="stable"), shape[1])
    assert_same(arguments["visits"], rows * 2**16 + probes)
    assert_same(ends, np.bincount(labels.ravel(), minlength=2**16).cumsum())
    if len(labels) == 7:
        raw_calls.check_variations(torch.ops.hotops._pq_sort_visits, arguments)


def test_two_runs_on_the_gpu_agree_with_the_cpu(cuda):
    """With enough rows for the default clusters. The GPU lists its pairs in no fixed order."""
    rows = torch.randn(25_000, 48)
    rows[-5000:] = rows[:5000] + 0.3 * torch.randn(5000, 48)
    expected = near_duplicates(rows, 0.95, device="cpu")
    assert 2000 < (expected != torch.arange(len(rows))).sum() < 5000
    for _ in range(2):
        assert_same(near_duplicates(rows, 0.95, device=cuda), expected)
