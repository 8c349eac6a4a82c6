"""select_k's figures, table and plot."""

import numpy as np
import pq_oracle
import pytest
from pq_samples import assert_same_fit, counts, small_codes, small_encoder, small_kmeans

from hotops.pq import select_k


def test_each_trial_describes_its_own_fit(device):
    codes = np.concatenate([small_codes(300), small_codes(300)[:100]])
    selection = select_k(small_encoder(), codes, [350, 10], iteration=3, seed=4, device=device)
    assert [trial.k for trial in selection.trials] == [350, 10]
    assert selection.trials[0].empty_share > 0
    for trial in selection.trials:
        assert_same_fit(trial.model, small_kmeans(trial.k, iteration=3, seed=4).fit(codes))
        labels, distances = pq_oracle.assign(
            codes, small_encoder().codewords, trial.model.cluster_centers_
        )
        _, sizes = np.unique(labels, return_counts=True)
        assert trial.mean_distance == distances.mean(dtype=np.float64)
        assert trial.empty_share == (trial.k - len(sizes)) / trial.k
        assert [trial.smallest, trial.median, trial.largest] == list(
            np.quantile(sizes, [0, 0.5, 1])
        )


def test_the_table_and_the_plot(tmp_path):
    selection = select_k(small_encoder(), small_codes(), np.array([1000, 10]), iteration=2)
    heading, *rows, note = str(selection).splitlines()
    assert "error on codes" in heading and "empty share" in heading
    assert "real error is unknown" in note and "real error" not in heading
    assert selection.trials[0].real_error is None
    assert [row.split()[0] for row in rows] == ["1,000", "10"]

    figure = selection.plot(tmp_path / "k.png")
    assert (tmp_path / "k.png").read_bytes().startswith(b"\x89PNG")
    drawn = figure.axes[0].lines[0].get_xydata().tolist()
    assert drawn == [[trial.k, trial.mean_distance] for trial in reversed(selection.trials)]


def test_vectors_give_the_real_error(device):
    selection = select_k(small_encoder(), small_codes(), [5, 50], vectors=counts(), device=device)
    for trial in selection.trials:
        centres = pq_oracle.decode(trial.model.cluster_centers_, small_encoder().codewords)
        errors = counts() - centres[trial.model.predict(small_codes())].astype(np.float64)
        assert trial.real_error == np.square(errors).sum(1).mean()
    heading, *rows = str(selection).splitlines()
    assert "real error" in heading and "error on codes" in heading
    assert [row.split()[1] for row in rows] == [f"{t.real_error:.5g}" for t in selection.trials]
    lines = selection.plot().axes[0].lines
    assert [line.get_label() for line in lines] == ["real error", "error on codes"]


def test_a_bad_k_is_found_before_any_fit():
    def unread():
        raise AssertionError("the codes were read")

    with pytest.raises(ValueError, match="but got 0"):
        select_k(small_encoder(), unread, [10, 0])
    with pytest.raises(ValueError, match="at least one cluster count"):
        select_k(small_encoder(), unread, [])
    with pytest.raises(ValueError, match="vectors with the 12 columns"):
        select_k(small_encoder(), unread, [10], vectors=small_codes())
