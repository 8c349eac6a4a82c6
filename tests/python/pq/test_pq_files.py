"""save and load."""

import json
import os
import pickle
import subprocess
import sys

import joblib
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from pq_samples import (
    assert_same,
    assert_same_fit,
    counts,
    small_codes,
    small_encoder,
    small_kmeans,
    with_centers,
)

from hotops.pq import PQEncoder, PQKMeans


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def rewrite(path, key, value):
    """Replaces an array, or a header entry such as "fields.fit.inertia". None removes it."""
    arrays = safetensors.numpy.load(path.read_bytes())
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["hotops.pq"])
    *parents, name = key.split(".")
    owner = arrays if key in arrays else header
    for parent in parents:
        owner = owner[parent]
    if value is None:
        del owner[name]
    else:
        owner[name] = value
    safetensors.numpy.save_file(arrays, path, {"hotops.pq": json.dumps(header)})


def test_an_encoder_comes_back(path):
    encoder = PQEncoder(np.int64(16), 4, 3, seed=5).fit(counts())
    encoder.save(str(path))
    loaded = PQEncoder.load(path)
    assert (loaded.get_params(), loaded.n_iter_) == (encoder.get_params(), 3)
    assert_same(loaded.codewords, encoder.codewords)
    assert_same(loaded.inverse_transform(small_codes()), encoder.inverse_transform(small_codes()))


def test_a_clustering_comes_back_with_its_encoder(device, path):
    kmeans = small_kmeans(iteration=3, tol=0.01, seed=2, empty_clusters="reseed")
    labels = kmeans.fit_predict(small_codes(), device=device)
    kmeans.save(path)
    loaded = PQKMeans.load(path)
    assert repr(loaded) == repr(kmeans)
    assert_same_fit(loaded, kmeans)
    assert_same(loaded.predict(loaded.encoder.transform(counts())), labels)


def test_centres_that_were_set_come_back(path):
    with_centers(small_encoder(), small_codes(9)).save(path)
    loaded = PQKMeans.load(path)
    assert_same(loaded.cluster_centers_, small_codes(9))
    assert (loaded.inertia_, loaded.n_iter_) == (None, None)


def test_a_model_loads_and_runs_without_a_gpu(path, tmp_path):
    kmeans = small_kmeans()
    labels = kmeans.fit_predict(small_codes())
    kmeans.save(path)
    np.save(tmp_path / "rows.npy", counts())
    script = (
        "import sys, numpy, hotops;"
        "kmeans = hotops.pq.PQKMeans.load(sys.argv[1]);"
        "print(kmeans.predict(kmeans.encoder.transform(numpy.load(sys.argv[2]))).tolist())"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, path, tmp_path / "rows.npy"],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    assert json.loads(output) == labels.tolist()


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        small_encoder().save(path)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_an_untrained_model_is_not_saved(path):
    for estimator in (PQEncoder(), small_kmeans()):
        with pytest.raises(ValueError, match="must be trained"):
            estimator.save(path)
    assert not path.exists()


@pytest.mark.parametrize("compress", [0, 3, 9, "gzip", "bz2", "xz", "lzma"])
def test_a_joblib_file_gets_the_way_to_bring_it_over(path, compress):
    joblib.dump({"codewords": small_encoder().codewords}, path, compress=compress)
    for kind in (PQEncoder, PQKMeans):
        with pytest.raises(ValueError, match=r"joblib.*from_codewords.*cluster_centers_"):
            kind.load(path)


def test_a_pickle_is_never_run(path, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path.write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(ValueError, match="pickle"):
        PQEncoder.load(path)
    assert not (tmp_path / "ran").exists()


def test_other_files_are_named(path):
    small_encoder().save(path)
    whole = path.read_bytes()
    with pytest.raises(ValueError, match="expected a PQKMeans, but the file holds a PQEncoder"):
        PQKMeans.load(path)
    for content in (b"", whole[:5], whole[:50], whole[:-1], whole + b"\n", b"a,b\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.safetensors: not a whole safetensors file"):
            PQEncoder.load(path)
    safetensors.numpy.save_file({"weight": np.ones(3)}, path)
    with pytest.raises(ValueError, match=r"not written by hotops\.pq"):
        PQEncoder.load(path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", 2, "version 1, but got 2"),
        ("fields", None, "'fields' is missing"),
        ("codewords", None, "'codewords' is missing"),
        ("codewords", np.ones((4, 16, 3), np.float16), "dtype float32, but got float16"),
        ("codewords", np.ones((4, 15, 3), np.float32), "m = 4 and k = 16"),
        ("codewords", np.full((4, 16, 3), np.nan, np.float32), "NaN"),
        ("centers", np.ones((39, 4), np.uint8), r"\[40, 4\], but got \[39, 4\]"),
        ("centers", np.full((40, 4), 16, np.uint8), "0 to 15, but row 0"),
        ("cluster_sizes", np.ones(39, np.int64), r"shape \(40,\)"),
        ("cluster_sizes", np.full(40, -1), "cluster size to be at least 0"),
        ("fields.encoder.k", 300, "k to be from 1 to 256"),
        ("fields.encoder.n_iter", "3", "n_iter to be an integer"),
        ("fields.encoder.fitted_on_integers", 2, "to be a bool"),
        ("fields.settings.tol", 7, "tol to be from 0 to 1"),
        ("fields.settings.seed", None, "'seed' is missing"),
        ("fields.settings.verbose", "loud", "verbose to be a bool"),
        ("fields.fit.inertia", -1.0, "inertia to be finite"),
        ("fields.fit.history", [[1.0, 0.5, 40]], "empty_clusters to be from 0 to 39"),
        ("fields.fit.stop_reason", "bored", "stop_reason"),
    ],
)
def test_every_field_is_checked(path, key, value, message):
    small_kmeans(iteration=1).fit(small_codes(100)).save(path)
    rewrite(path, key, value)
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{message}"):
        PQKMeans.load(path)


def test_headers_that_claim_or_nest_too_much(path):
    small_kmeans(iteration=1).fit(small_codes(100)).save(path)
    whole = path.read_bytes()
    rewrite(path, "fields.settings.tol", 10**400)
    with pytest.raises(ValueError, match=r"model\.safetensors: .*too large"):
        PQKMeans.load(path)
    for content, message in [
        ((2**60).to_bytes(8, "little") + whole[8:], "not a whole"),
        (whole.replace(b'"shape":[40,4]', b'"shape":[99,9]'), "not a whole"),
        (safetensors.numpy.save({}, {"hotops.pq": "[" * 10**6}), "the header's JSON is nested"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"model\.safetensors: {message}"):
            PQKMeans.load(path)
