"""A table is freed when its last user drops it, without waiting for Python to collect garbage."""

import gc
import weakref

import numpy as np
import pytest
import torch

from hotops.pq import KMeans, PQEncoder, PQKMeans, near_duplicates


def vectors():
    return np.random.default_rng(0).standard_normal((300, 8), np.float32)


def encoder():
    return PQEncoder(4, 2, 1).fit(vectors(), verbose=0)


def codes():
    return encoder().transform(vectors(), verbose=0)


CALLS = {
    "encode": (vectors, lambda x, **run: PQEncoder(4, 2, 1).fit_transform(x, **run)),
    "decode": (codes, lambda x, **run: encoder().inverse_transform(x, **run)),
    "pq labels": (codes, lambda x, **run: PQKMeans(encoder(), 3, 1).fit_predict(x, **run)),
    "labels": (vectors, lambda x, **run: KMeans(3).fit_predict(x, **run)),
    "distances": (vectors, lambda x, **run: KMeans(3).fit(x, **run).transform(x, **run)),
    "duplicates": (vectors, lambda x, **run: near_duplicates(x, 0.9, **run)),
}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("name", CALLS)
def test_the_input_and_the_result_are_freed(device, name, on_host):
    make, call = CALLS[name]
    table = torch.tensor(make(), device="cpu" if on_host else device)
    result = call(table, device=device)
    storages = [weakref.ref(each.untyped_storage()) for each in (table, result)]
    del table, result
    assert [storage() is None for storage in storages] == [True, True]


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize(
    ("outlier", "message"),
    [(np.nan, "row 200 of X holds nan"), (1e100, "row 200 of X holds 1e"), (None, "would merge")],
)
@pytest.mark.parametrize("estimator", [lambda: KMeans(3), lambda: PQEncoder(4, 2, 1)])
def test_a_refused_input_is_freed(device, estimator, outlier, message):
    table = vectors().astype(np.float64)
    if outlier is None:
        table[::2] += 1e12
    else:
        table[200] = outlier
    with pytest.raises(ValueError, match=message):
        estimator().fit(table, device=device)
    reference = weakref.ref(table)
    del table
    assert reference() is None
