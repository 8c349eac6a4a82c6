"""Real molecules and SIFT vectors, against chelombus's published model and scikit-learn."""

import numpy as np
import pytest
from pq_samples import assert_same, squared_error, with_centers
from sklearn.cluster import KMeans

from hotops.pq import PQEncoder


@pytest.fixture(scope="module")
def enamine(data_dir):
    return dict(np.load(data_dir / "pq/enamine_model.npz"))


@pytest.fixture(scope="module")
def mqn(data_dir):
    return np.load(data_dir / "pq/mqn.npz")["fingerprints"]


@pytest.fixture(scope="module", params=["mqn", "sift"])
def scikit_learn_fit(request, data_dir, mqn):
    """Rows, and the codewords that scikit-learn's k-means++ finds for them."""
    if request.param == "mqn":
        rows, m = mqn[::16], 6
    else:
        rows, m = np.load(data_dir / "pq/sift10k.npz")["vectors"][:5000], 8
    pieces = np.split(rows.astype(np.float32), m, axis=1)
    fits = [KMeans(256, n_init=1, max_iter=20, random_state=0).fit(piece) for piece in pieces]
    return rows, np.stack([fit.cluster_centers_ for fit in fits])


def test_the_published_encoder_gives_the_recorded_codes(device, enamine, mqn):
    encoder = PQEncoder.from_codewords(enamine["codewords"])
    rows = mqn[: len(enamine["codes"])]
    assert_same(encoder.transform(rows, device=device), enamine["codes"])


@pytest.mark.parametrize("method", ["auto", "tree", "dense"])
def test_the_published_model_gives_the_recorded_labels(device, code_path, enamine, method):
    kmeans = with_centers(PQEncoder.from_codewords(enamine["codewords"]), enamine["centers"])
    step = 25 if (device, method) == ("cpu", "dense") else 1
    labels = kmeans.predict(enamine["codes"][::step], device=device, method=method)
    assert_same(labels, enamine["labels"][::step])


def test_the_error_is_within_3_percent_of_scikit_learns(device, scikit_learn_fit):
    rows, theirs = scikit_learn_fit
    ours = PQEncoder(m=len(theirs)).fit(rows, device=device).codewords
    assert squared_error(rows, ours) <= 1.03 * squared_error(rows, theirs)


def test_repetitive_counts_leave_no_codeword_dead(device, mqn):
    codes = PQEncoder(m=6, iterations=5).fit_transform(mqn[::3], device=device)
    assert [len(np.unique(column)) for column in codes.T] == [256] * 6
