"""scikit-learn's conventions: labels, column names, scores and data frames."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pq_oracle
import pytest
import scipy.sparse
import sklearn
import torch
from pq_samples import assert_same, counts, small_codes, small_encoder, small_kmeans
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from hotops.pq import KMeans, PQEncoder, PQKMeans, select_k
from hotops.pq._io import model_file

NAMES = list("abcdefghijkl")
CODE_NAMES = [f"pqencoder{piece}" for piece in range(4)]


def frame(rows=300):
    return pd.DataFrame(counts(rows), pd.Index(np.arange(rows)[::-1] * 3, name="id"), NAMES)


CLUSTERERS = {
    "PQKMeans": (lambda: small_kmeans(9), small_codes(300)),
    "KMeans": (lambda: KMeans(9, 3), counts(300)),
    "KMeans on codes": (lambda: KMeans(9, 3, encoder=small_encoder()), small_codes(300)),
}
each_clusterer = pytest.mark.parametrize(("make", "rows"), CLUSTERERS.values(), ids=CLUSTERERS)
ESTIMATORS = {**CLUSTERERS, "PQEncoder": (lambda: PQEncoder(16, 5, 2), counts(300))}
each_estimator = pytest.mark.parametrize(("make", "rows"), ESTIMATORS.values(), ids=ESTIMATORS)


@each_clusterer
def test_labels_cost_no_pass_and_no_copy(device, make, rows):
    reads = []

    def read():
        reads.append(None)
        return iter(np.split(rows, 3))

    model = make().fit(read, device=device)
    labels, passes = model.labels_, len(reads)
    assert_same(labels, model.predict(rows))
    model.fit(read, device=device, compute_labels=False)
    assert len(reads) == 2 * passes
    assert not hasattr(model, "labels_")
    assert model.fit_predict(rows, device=device) is model.labels_
    out = np.empty(len(rows), np.int32)
    assert model.fit_predict(rows, out=out, device=device) is out is model.labels_
    assert_same(out, labels)


@each_clusterer
def test_labels_are_pickled_but_not_saved(device, make, rows, tmp_path):
    assert not hasattr(make(), "labels_")
    model = make().fit(torch.from_numpy(rows).to(device), device=device)
    assert model.labels_.device.type == copy.deepcopy(model).labels_.device.type == device
    unpickled = pickle.loads(pickle.dumps(model)).labels_
    assert unpickled.is_cpu
    assert_same(unpickled, model.labels_)
    model.save(tmp_path / "with")
    make().fit(rows, compute_labels=False).save(tmp_path / "without")
    assert (tmp_path / "with").read_bytes() == (tmp_path / "without").read_bytes()
    assert not hasattr(type(model).load(tmp_path / "with"), "labels_")
    model.cluster_centers_ = model.cluster_centers_[::-1]
    assert not hasattr(model, "labels_")


def test_select_k_keeps_no_labels():
    assert not hasattr(select_k(small_encoder(), small_codes(99), [3]).trials[0].model, "labels_")


@each_estimator
@pytest.mark.parametrize("library", [pd, pl])
def test_column_names_must_match_the_fit(make, rows, library, tmp_path):
    names = NAMES[: rows.shape[1]]
    table = library.DataFrame(dict(zip(names, rows.T, strict=True)))
    model = make()
    assert not hasattr(model, "n_features_in_") and not hasattr(model, "feature_names_in_")
    with pytest.raises(NotFittedError):
        model.score(rows)
    with pytest.raises(ValueError, match=r"every chunk .* column 0 is '.' in place of 'a'"):
        model.fit([table, table[names[::-1]]])
    model.fit(table).save(tmp_path / "model")
    for twin in model, type(model).load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert twin.n_features_in_ == len(names)
        np.testing.assert_array_equal(twin.feature_names_in_, np.array(names, object), strict=True)
        assert twin.score(table) == twin.score(rows) == make().fit(rows).score(rows)
        for call in twin.score, getattr(twin, "predict", None) or twin.transform:
            for bad in table[names[::-1]], [rows, table[names[::-1]]]:
                with pytest.raises(ValueError, match=r"column 0 is '.' in place of 'a'"):
                    call(bad)
    for unnamed in rows, pd.DataFrame(rows):
        assert not hasattr(model.fit(unnamed), "feature_names_in_")


@pytest.mark.parametrize("names", [NAMES[:5], "abcdefghijkl", [1] * 12])
def test_bad_names_in_a_file_are_refused(tmp_path, names):
    fields, arrays = small_encoder()._stored()
    model_file.save(tmp_path / "bad", "PQEncoder", {**fields, "feature_names": names}, arrays)
    with pytest.raises(ValueError, match="a list of 12 strings"):
        PQEncoder.load(tmp_path / "bad")


def test_nullable_and_boolean_columns():
    table = frame().convert_dtypes().assign(c=lambda table: table.c > 9)
    assert_same(small_encoder().transform(table), small_encoder().transform(table.astype(float)))
    table.iloc[7, 0] = pd.NA
    with pytest.raises(ValueError, match="row 7 of X holds NaN"):
        small_encoder().transform(table)
    with pytest.raises(TypeError, match="real numbers"):
        small_encoder().transform(frame().assign(c="text"))
    with pytest.raises(TypeError, match="sparse: call its toarray"):
        small_encoder().transform(scipy.sparse.csr_array(counts(9)))


def test_the_score_of_codes_is_minus_their_inertia(device):
    kmeans = small_kmeans().fit(small_codes(300))
    assert kmeans.score(small_codes(300), device=device) == -kmeans.inertia_
    codes = small_codes()
    distances = pq_oracle.assign(codes, kmeans.encoder.codewords, kmeans.cluster_centers_)[1]
    for data in codes, lambda: iter(np.split(codes, 4)):
        assert kmeans.score(data, device=device, batch_size=77) == -distances.sum(dtype=float)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e12, 1), (0, 1e-30)])
def test_the_encoders_score_is_minus_its_error(device, offset, scale):
    rows = np.random.default_rng(0).normal(size=(400, 11)) * scale + offset
    encoder = PQEncoder(16, 3, 2).fit(rows)
    error = np.square(rows - encoder.inverse_transform(encoder.transform(rows))).sum()
    score = encoder.score(rows, device="cpu")
    assert score == pytest.approx(-error, rel=1e-6, abs=0)
    assert encoder.score(iter(np.split(rows, 4)), device=device, batch_size=7) == score


def test_grid_searches_need_no_scoring():
    encoder = PQEncoder(16, 4, 2)
    pipeline = make_pipeline(encoder, PQKMeans(encoder, 1, 2)).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"pqkmeans__k": [2, 20, 5]}, cv=2, error_score="raise")
    assert search.fit(frame()).best_params_ == {"pqkmeans__k": 20}
    assert search.score(frame()) == -search.best_estimator_[-1].inertia_
    assert list(search.feature_names_in_) == NAMES
    search = GridSearchCV(encoder, {"m": [1, 5, 2]}, cv=2, error_score="raise")
    assert search.fit(frame()).best_params_ == {"m": 5}


def test_a_cloned_kmeans_decodes_with_its_own_pipelines_encoder():
    encoder = PQEncoder(16, 4, 2)
    expected = make_pipeline(encoder, KMeans(9, encoder=encoder)).fit(counts(300))[1]
    encoder.fit(counts(seed=1))
    pipeline = clone(make_pipeline(encoder, KMeans(9, encoder=encoder))).fit(counts(300))
    assert pipeline[1].encoder is pipeline[0]
    assert_same(pipeline[1].cluster_centers_, expected.cluster_centers_)


def test_a_change_from_codes_to_vectors_forgets_the_columns(tmp_path):
    codes = pd.DataFrame(small_codes(300), columns=CODE_NAMES)
    KMeans(9, encoder=small_encoder()).fit(codes).set_params(encoder=None).save(tmp_path / "model")
    kmeans = KMeans.load(tmp_path / "model")
    assert kmeans.n_features_in_ == len(NAMES)
    assert_same(kmeans.predict(frame()), kmeans.predict(counts(300)))


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_select_k_without_an_encoder_fits_the_vectors(metric):
    rows = counts(300)
    selection = select_k(None, rows, [3, 20], iteration=4, metric=metric)
    for trial in selection.trials:
        expected = KMeans(trial.k, 4, metric=metric).fit(rows)
        assert_same(trial.model.cluster_centers_, expected.cluster_centers_)
        assert trial.real_error == expected.inertia_ / 300
    assert "real error" in str(selection) and "codes" not in str(selection)
    with pytest.raises(ValueError, match="no effect without an encoder"):
        select_k(None, rows, [3], vectors=rows)
    with pytest.raises(ValueError, match="metric of PQk-means"):
        select_k(small_encoder(), small_codes(99), [3], metric="cosine")


def test_a_pandas_result_keeps_the_index(device):
    table = frame()
    expected = pd.DataFrame(PQEncoder(16, 4, 2).fit_transform(table), table.index, CODE_NAMES)
    encoder = PQEncoder(16, 4, 2).set_output(transform="pandas").set_output()
    chunks = [table[:7], table[7:100], table[100:]]
    for twin in encoder, clone(encoder), pickle.loads(pickle.dumps(encoder)):
        pd.testing.assert_frame_equal(twin.fit_transform(table, device=device), expected)
    pd.testing.assert_frame_equal(encoder.fit_transform(chunks, device=device), expected)
    pd.testing.assert_frame_equal(encoder.transform(iter(chunks), device=device), expected)
    from_tensor = encoder.transform(torch.from_numpy(counts(300)).to(device), device=device)
    pd.testing.assert_frame_equal(from_tensor, expected.reset_index(drop=True))
    assert_same(encoder.inverse_transform(expected), encoder.inverse_transform(expected.values))
    out = np.empty((300, 4), np.uint8)
    assert encoder.transform(table, out=out) is out


@pytest.mark.parametrize(("container", "library"), [("pandas", pd), ("polars", pl)])
def test_the_global_setting_reaches_a_cloned_pipeline(container, library):
    encoder = PQEncoder(16, 4, 2)
    expected = make_pipeline(encoder, PQKMeans(encoder, 9)).fit_predict(counts(300))
    table = library.DataFrame(dict(zip(NAMES, counts(300).T, strict=True)))
    encoder.fit(counts(seed=1))
    with sklearn.config_context(transform_output=container):
        pipeline = clone(make_pipeline(encoder, PQKMeans(encoder, 9))).fit(table)
        assert pipeline[1].encoder is pipeline[0]
        assert_same(pipeline.predict(table), expected)
        codes = pipeline[0].transform(table)
        assert isinstance(codes, library.DataFrame) and list(codes.columns) == CODE_NAMES
        assert pipeline[0].transform(table[:4]).to_numpy().tolist() == codes[:4].to_numpy().tolist()
        assert list(pipeline[:1].get_feature_names_out()) == CODE_NAMES
        joined = make_column_transformer((encoder, NAMES[:10]), remainder="passthrough")
        assert list(joined.fit_transform(table).columns)[3:5] == [
            "pqencoder__pqencoder3",
            "remainder__k",
        ]
        assert isinstance(encoder.set_output(transform="default").transform(table), np.ndarray)
    with pytest.raises(ValueError, match="but got 'arrow'"):
        encoder.set_output(transform="arrow")


def test_hotops_imports_none_of_these_libraries():
    script = """if True:
        import sys
        sys.modules.update(sklearn=None, pandas=None, polars=None)
        from hotops.pq import PQEncoder, PQKMeans
        encoder, rows = PQEncoder(2, 2), [[1, 2, 3], [4, 5, 6]]
        print(PQKMeans(encoder, 1).fit(encoder.fit_transform(rows)).labels_, encoder.score(rows))
    """
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "[0 0] -0.0\n", run.stderr


OWN_ERRORS = [
    "check_complex_data",
    "check_dtype_object",
    "check_estimators_empty_data_messages",
    "check_estimators_nan_inf",
    "check_fit2d_1sample",
    "check_fit2d_predict1d",
    "check_n_features_in_after_fitting",
]
DEPARTURES = {
    **dict.fromkeys(OWN_ERRORS, "it is refused with another error"),
    "check_do_not_raise_errors_in_init_or_set_params": "the constructor checks its arguments",
    "check_dont_overwrite_parameters": "chelombus's attributes have no trailing underscore",
    "check_dict_unchanged": "a cloned encoder records a fingerprint of its codes",
}


@pytest.mark.filterwarnings("ignore:.*does not inherit from")
def test_the_estimator_checks():
    estimator_checks.check_estimator(
        PQEncoder(2, 2, 2), expected_failed_checks=DEPARTURES, on_skip=None
    )
    for check in (
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_global_output_transform_pandas,
        estimator_checks.check_set_output_transform_polars,
    ):
        check("PQEncoder", PQEncoder(2, 2, 2))
        check("KMeans", KMeans(2, 2))
