"""python -m hotops cluster: the choice of method, distances, the error and saved models."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from pq_samples import assert_same, assert_same_fit, counts

from hotops.pq import KMeans, PQEncoder, PQKMeans, _cluster_files, _cluster_options
from hotops.pq._io.checkpoint import Checkpoint

ROWS = counts(600)
FIT = "-k 20 --model model"
METHODS = [
    "--method kmeans",
    "--method kmeans --metric cosine",
    "--method kmeans-codes -m 5 --codewords 8",
    "--method kmeans-codes -m 5 --codewords 8 --metric cosine",
    "--method pq -m 5 --codewords 8",
]


@pytest.fixture
def cluster(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds rows.npy, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS)

    def run(arguments):
        labels = "" if "--labels" in arguments else "--labels labels.npy"
        monkeypatch.setattr(sys, "argv", f"hotops cluster {arguments} {labels}".split())
        capsys.readouterr()
        runpy.run_module("hotops", run_name="__main__")
        return capsys.readouterr()

    return run


def real_distances(rows, method):
    """To the centres in the files that the command wrote, in float64."""
    if "--method pq" in method:
        model = PQKMeans.load("model")
        centers = model.encoder.inverse_transform(model.cluster_centers_, round=False)
    else:
        centers = KMeans.load("model").cluster_centers_
    rows, nearest = rows.astype(np.float64), centers[np.load("labels.npy")].astype(np.float64)
    if "cosine" not in method:
        return ((rows - nearest) ** 2).sum(1)
    lengths = np.linalg.norm(rows, axis=1) * np.linalg.norm(nearest, axis=1)
    return 1 - (rows * nearest).sum(1) / lengths


def printed_error(out):
    return float(re.search(r"distance ([^ ,\n]+)", out)[1])


@pytest.mark.parametrize("method", METHODS)
def test_it_says_how_many_clusters_are_empty(cluster, method):
    np.save("repeats.npy", np.tile(ROWS[:3], (100, 1)))
    out, _ = cluster(f"repeats.npy {FIT} {method}")
    assert len(np.unique(np.load("labels.npy"))) == 3
    assert out.endswith(", with no rows in 17 of the clusters\n")
    assert "no rows" not in cluster(f"repeats.npy -k 3 --model model {method}").out


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("distances", ["", "--distances distances.npy"])
def test_the_default_is_k_means(cluster, device, metric, distances):
    options = f"--metric {metric} --iterations 5 --tol 0 --seed 2 --device {device} {distances}"
    out, err = cluster(f"rows.npy {FIT} {options}")
    assert err.startswith("Clustering 600 rows of 12 values by k-means, because")
    assert out.startswith("600 rows in 20 clusters by k-means: ")
    kmeans = KMeans(20, 5, tol=0, metric=metric, seed=2)
    assert_same(np.load("labels.npy"), kmeans.fit_predict(ROWS))
    assert_same_fit(KMeans.load("model"), kmeans)
    with pytest.raises(ValueError, match=r"holds a KMeans: open it with KMeans\.load"):
        PQKMeans.load("model")


def test_k_means_over_codes(cluster, device):
    rows = counts(600, 100)
    np.save("rows.npy", rows)
    cluster(f"rows.npy {FIT} --method kmeans-codes --codewords 8 --seed 1 --device {device}")
    encoder = PQEncoder(8, 13, seed=1).fit(rows)
    kmeans = KMeans(20, seed=1, encoder=encoder)
    assert_same(np.load("labels.npy"), kmeans.fit_predict(encoder.transform(rows)))
    assert_same_fit(KMeans.load("model"), kmeans)


@pytest.mark.parametrize(
    ("width", "options", "method"),
    [
        (2, "", "k-means"),
        (3, "", "PQk-means"),
        (128, "--method auto", "PQk-means"),
        (129, "", "k-means over PQ codes"),
        (3, "--metric cosine", "k-means over PQ codes"),
        (129, "--method kmeans", "k-means"),
        (2, "-m 2", "PQk-means"),
        (2, "--codewords 256", "PQk-means"),
        (2, "--encoder-iterations 0", "PQk-means"),
        (2, "--encoder-rows 300", "PQk-means"),
        (129, "--empty-clusters keep", "PQk-means"),
    ],
)
def test_the_choice_of_method(cluster, monkeypatch, width, options, method):
    monkeypatch.setattr(_cluster_options, "_MOST_VALUES_TO_REREAD", 2 * 260)
    np.save("rows.npy", counts(260, width) + 1)
    out, err = cluster(f"rows.npy {FIT} --iterations 1 {options}")
    assert f"by {method}: " in out and f"by {method}, because" in err


@pytest.mark.parametrize("method", METHODS)
def test_distances_and_the_error_are_those_of_the_original_rows(cluster, device, method):
    others = counts(70, seed=1)
    np.save("others.npy", others)
    jobs = (ROWS, f"rows.npy {FIT} {method}"), (others, "others.npy --assign model")
    for rows, job in jobs:
        out, _ = cluster(f"{job} --distances distances.npy --device {device}")
        distances, expected = np.load("distances.npy"), real_distances(rows, method)
        assert distances.dtype == np.float32
        np.testing.assert_allclose(distances, expected, rtol=2e-6, atol=3e-7)
        assert printed_error(out) == pytest.approx(expected.mean(), rel=2e-5)


@pytest.mark.parametrize("method", [METHODS[0], METHODS[2], METHODS[4]])
def test_distances_that_float32_cannot_hold(cluster, method):
    np.save("rows.npy", ROWS * 1e30)
    cluster(f"rows.npy {FIT} {method} --distances distances.npy")
    expected = real_distances(ROWS * 1e30, method)
    np.testing.assert_allclose(np.load("distances.npy"), expected, rtol=1e-5)


@pytest.mark.parametrize("method", METHODS[2:])
def test_the_error_of_many_rows_comes_from_a_sample(cluster, monkeypatch, method):
    monkeypatch.setattr(_cluster_files, "sampling_step", lambda count: 7)
    out, _ = cluster(f"rows.npy {FIT} {method}")
    assert "on 86 evenly spaced rows" in out
    assert printed_error(out) == pytest.approx(real_distances(ROWS, method)[::7].mean(), rel=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_a_saved_model_gives_the_labels_of_its_fit(cluster, device, method):
    cluster(f"rows.npy {FIT} {method} --distances distances.npy")
    model = Path("model").read_bytes()
    out, err = cluster(f"rows.npy --assign model --labels 1 --distances 2 --device {device} -q")
    assert "stopped" not in out and err == ""
    assert_same(np.load("1"), np.load("labels.npy"))
    assert_same(np.load("2"), np.load("distances.npy"))
    assert Path("model").read_bytes() == model


@pytest.mark.parametrize("method", ["kmeans", "pq"])
def test_a_checkpoint_resumes_by_its_own_method(cluster, monkeypatch, method):
    save = Checkpoint.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    job = f"rows.npy {FIT} --tol 0"
    whole = cluster(f"{job} --method {method} --labels whole.npy").out
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Checkpoint, "save", save_and_stop)
        cluster(f"{job} --method {method} --checkpoint checkpoint")
    out, err = cluster(f"{job} --checkpoint checkpoint")
    assert out == whole and "Iteration 2/20" in err and "Iteration 1/20" not in err
    assert_same(np.load("labels.npy"), np.load("whole.npy"))


def test_a_second_run_into_the_input_folder(cluster):
    Path("in").mkdir()
    for name, rows in zip("ab", np.split(ROWS, [250]), strict=True):
        table = pa.table({"ids": [[1]] * len(rows), "embedding": list(rows)})
        pyarrow.parquet.write_table(table, f"in/{name}.parquet")
    cluster(f"rows.npy {FIT}")
    for _ in range(2):
        outputs = "--labels in/labels.npy --distances in/distances.npy --model in/model"
        assert cluster(f"in --column embedding -k 20 {outputs} --quiet").err == ""
        assert_same(np.load("in/labels.npy"), np.load("labels.npy"))


@pytest.mark.parametrize("method", METHODS)
def test_a_bad_row_is_named(cluster, method):
    cluster(f"rows.npy {FIT} {method}")
    for value in [np.nan, 0] if "cosine" in method else [np.nan]:
        np.save("bad.npy", np.where(np.arange(600)[:, None] == 41, value, ROWS))
        for job in f"{FIT} {method}", "--assign model":
            with pytest.raises(SystemExit, match=r"bad\.npy: row 41 holds"):
                cluster(f"rows.npy bad.npy {job}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-k 20", "expected --clusters and --model, or --assign"),
        ("--model model", "expected --clusters and --model, or --assign"),
        (f"{FIT} --method kmeans -m 4", "--m has no effect with --method kmeans"),
        (f"{FIT} --method kmeans-codes --empty-clusters keep", "--empty-clusters has no effect"),
        (f"{FIT} --metric cosine -m 4", "no --metric cosine, .* because --m is given"),
        (f"{FIT} --metric cosine --method pq", "no --metric cosine"),
        (f"{FIT} --checkpoint narrow.npy", r"narrow\.npy: not a whole safetensors file"),
        ("--assign model -k 20", "--clusters has no effect with --assign"),
        ("--assign model --seed 0", "--seed has no effect with --assign"),
        ("--assign model --metric l2", "--metric has no effect with --assign"),
        ("--assign model --model other", "--model has no effect with --assign"),
        ("--assign model --labels model", "a file of its own"),
        ("--assign missing", "No such file"),
        ("--assign encoder", "expected a KMeans or a PQKMeans, but the file holds a PQEncoder"),
        ("--assign narrow", "narrow: the model is for vectors of 5 values, but these have 12"),
    ],
)
def test_bad_options_change_nothing(cluster, arguments, message):
    np.save("narrow.npy", ROWS[:, :5])
    KMeans(2, 1).fit(ROWS).save("model")
    KMeans(2, 1).fit(ROWS[:, :5]).save("narrow")
    PQEncoder.from_codewords(np.ones((4, 2, 3))).save("encoder")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(SystemExit, match=f"hotops cluster: .*{message}"):
        cluster(f"rows.npy {arguments}")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_cosine_distances_are_float32_whatever_the_centres(cluster):
    kmeans = KMeans(20, metric="cosine")
    kmeans.cluster_centers_ = ROWS[:20] * 1e60
    kmeans.save("model")
    cluster("rows.npy --assign model --distances distances.npy")
    expected = np.float32(real_distances(ROWS, "cosine"))
    np.testing.assert_allclose(np.load("distances.npy"), expected, atol=1e-6, strict=True)


def test_a_checkpoint_of_another_method_is_named(cluster):
    cluster(f"rows.npy {FIT} {METHODS[2]} --checkpoint checkpoint")
    with pytest.raises(SystemExit, match="has method = kmeans-codes"):
        cluster(f"rows.npy {FIT} --checkpoint checkpoint")
