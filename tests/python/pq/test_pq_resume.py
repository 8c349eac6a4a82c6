"""Ctrl-C and checkpoints."""

import _thread
import copy
import threading

import numpy as np
import pytest
import torch
from pq_samples import (
    assert_same,
    assert_same_fit,
    counts,
    small_codes,
    small_encoder,
    small_kmeans,
    with_centers,
)

from hotops.pq import PQEncoder, PQKMeans, _seeding


class Passes:
    """A source that counts its passes, and is interrupted in the middle of one."""

    def __init__(self, table, device, interrupted_in=None):
        # On the device, since a fit reads host data only once if it fits there.
        self.chunks = torch.from_numpy(table).to(device).chunk(2)
        self.interrupted_in = interrupted_in
        self.count = 0

    def __call__(self):
        self.count += 1
        yield self.chunks[0]
        if self.count == self.interrupted_in:
            raise KeyboardInterrupt
        yield self.chunks[1]


@pytest.fixture
def checkpoint(tmp_path):
    return tmp_path / "checkpoint.safetensors"


def test_ctrl_c_stops_a_pass_over_one_array(device):
    codes = np.zeros((1_000_000, 4), np.uint8)
    labels = np.full(len(codes), -1, np.int32)
    kmeans = with_centers(small_encoder(), small_codes(5))
    ended = threading.Event()

    def press_once_started():
        while not ended.wait(0.001):
            if labels[0] >= 0:
                return _thread.interrupt_main()

    presser = threading.Thread(target=press_once_started)
    presser.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            kmeans.predict(codes, out=labels, device=device, batch_size=10)
    finally:
        ended.set()
        presser.join()
    assert labels[-1] == -1


def test_an_interrupted_fit_leaves_the_estimator_as_it_was(device):
    encoder = small_encoder()
    with pytest.raises(KeyboardInterrupt):
        encoder.fit(Passes(counts(), device, interrupted_in=3), device=device)
    assert_same(encoder.codewords, small_encoder().codewords)

    kmeans = small_kmeans().fit(small_codes(500))
    with pytest.raises(KeyboardInterrupt):
        kmeans.fit(Passes(small_codes(), device, interrupted_in=3), device=device)
    assert_same_fit(kmeans, small_kmeans().fit(small_codes(500)))


def test_the_encoder_resumes_on_any_device(device, checkpoint):
    unbroken, rest = Passes(counts(), "cpu"), Passes(counts(), "cpu")
    expected = PQEncoder(16, 4, 6).fit(unbroken, device="cpu")
    with pytest.raises(KeyboardInterrupt):
        PQEncoder(16, 4, 6).fit(Passes(counts(), device, 4), device=device, checkpoint=checkpoint)
    resumed = PQEncoder(16, 4, 6).fit(rest, device="cpu", checkpoint=checkpoint, batch_size=333)
    assert_same(resumed.codewords, expected.codewords)
    assert resumed.n_iter_ == 6
    assert rest.count == unbroken.count - 2


@pytest.mark.parametrize("empty_clusters", ["keep", "reseed"])
def test_clustering_resumes_from_every_pass(device, tmp_path, empty_clusters):
    encoder = small_encoder()
    # Equal codewords make empty clusters.
    encoder.codewords[:, 4:] = encoder.codewords[:, :1]
    codes = np.random.default_rng(0).integers(16, size=(1000, 4), dtype=np.uint8)

    def fit(source, **run):
        return PQKMeans(encoder, 60, 3, empty_clusters=empty_clusters).fit(source, **run)

    unbroken = Passes(codes, "cpu")
    expected = fit(unbroken, device="cpu")
    assert expected.n_iter_ == 3 and expected.history_[0].empty_clusters > 0
    for interrupted_in in range(1, unbroken.count + 1):
        checkpoint = tmp_path / str(interrupted_in)
        with pytest.raises(KeyboardInterrupt):
            fit(Passes(codes, "cpu", interrupted_in), device="cpu", checkpoint=checkpoint)
        rest = Passes(codes, device)
        assert_same_fit(fit(rest, device=device, checkpoint=checkpoint), expected)
    assert rest.count == 2


def test_the_iteration_limit_may_be_raised_but_not_lowered(device, tmp_path):
    for limit in (2, 50, 60):
        run = {"device": device, "checkpoint": tmp_path / "encoder"}
        encoder = PQEncoder(4, 4, limit).fit(counts(300), **run)
        unbroken = PQEncoder(4, 4, limit).fit(counts(300))
        assert_same(encoder.codewords, unbroken.codewords)
        assert encoder.n_iter_ == unbroken.n_iter_
        run = {"device": device, "checkpoint": tmp_path / "kmeans"}
        kmeans = small_kmeans(iteration=limit).fit(small_codes(), **run)
        assert_same_fit(kmeans, small_kmeans(iteration=limit).fit(small_codes()))
    with pytest.raises(ValueError, match="past this fit's limit of 2"):
        small_kmeans(iteration=2).fit(small_codes(), **run)


def test_a_checkpoint_of_another_fit_is_refused_and_kept(checkpoint):
    small_kmeans(iteration=1).fit(small_codes(), checkpoint=checkpoint)
    saved = checkpoint.read_bytes()
    other_encoder = PQEncoder.from_codewords(small_encoder().codewords * 2)
    for estimator, data, message in [
        (small_kmeans(41), small_codes(), "k = 40, but this fit has 41"),
        (small_kmeans(seed=1), small_codes(), "seed = 0, but this fit has 1"),
        (small_kmeans(), small_codes(1999), "rows = 2000, but this fit has 1999"),
        (small_kmeans(), small_codes()[::-1], "other data"),
        (PQKMeans(other_encoder, 40), small_codes(), "other data"),
        (PQEncoder(16, 4), counts(), "holds a PQKMeans checkpoint"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator.fit(data, checkpoint=checkpoint)
    assert checkpoint.read_bytes() == saved


def test_the_encoder_refuses_a_checkpoint_of_other_rows(checkpoint):
    PQEncoder(16, 4, 1).fit(counts(), checkpoint=checkpoint)
    with pytest.raises(ValueError, match="other data"):
        PQEncoder(16, 4, 2).fit(counts(seed=1), checkpoint=checkpoint)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_encoder_notices_changes_outside_its_sample(device, checkpoint, monkeypatch, dtype):
    monkeypatch.setattr(_seeding, "_SAMPLE_ROWS", 16)
    rows = np.random.default_rng(0).standard_normal((2000, 4)).astype(dtype)
    PQEncoder(4, 2, 1).fit(rows, checkpoint=checkpoint, device="cpu")
    for place, values in [
        ((1234, 3), np.nextafter(rows[1234, 3], dtype(9))),
        (np.s_[1999, :2], -rows[1999, :2]),
        (np.s_[5:7, 0], -rows[5:7, 0]),
        (np.s_[7], rows[7, ::-1]),
        (np.s_[8:10], rows[[9, 8]]),
    ]:
        changed = rows.copy()
        changed[place] = values
        with pytest.raises(ValueError, match="other data"):
            PQEncoder(4, 2, 2).fit(changed, checkpoint=checkpoint, device=device)
    same = np.array_split(np.asfortranarray(rows, np.float64), 3)
    resumed = PQEncoder(4, 2, 2).fit(same, checkpoint=checkpoint, device=device, batch_size=300)
    assert_same(resumed.codewords, PQEncoder(4, 2, 2).fit(rows).codewords)


def test_two_fits_cannot_share_a_checkpoint(checkpoint):
    for estimator, table in [(PQEncoder(16, 4, 1), counts()), (small_kmeans(), small_codes())]:

        def read_while_another_starts(estimator=estimator, table=table):
            with pytest.raises(FileExistsError, match="another job"):
                copy.copy(estimator).fit(table, checkpoint=checkpoint)
            return [table]

        estimator.fit(read_while_another_starts, checkpoint=checkpoint)
        assert list(checkpoint.parent.iterdir()) == [checkpoint]
        checkpoint.unlink()


def test_a_checkpoint_that_cannot_be_written_fails_before_any_iteration(tmp_path):
    for estimator, table in [(PQEncoder(16, 4), counts()), (small_kmeans(), small_codes())]:
        source = Passes(table, "cpu")
        with pytest.raises(FileNotFoundError, match="missing does not exist"):
            estimator.fit(source, device="cpu", checkpoint=tmp_path / "missing" / "checkpoint")
        assert source.count == 0


def test_a_checkpoint_notices_one_changed_code(tmp_path):
    codes = small_codes()
    small_kmeans(3, iteration=1).fit(codes, checkpoint=tmp_path / "checkpoint")
    codes[1234, 2] ^= 1
    with pytest.raises(ValueError, match="other data"):
        small_kmeans(3, iteration=2).fit(codes, checkpoint=tmp_path / "checkpoint")
