"""The estimators under scikit-learn, as torch modules, and in scripts written for chelombus."""

import copy
import pickle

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
)
from sklearn.base import clone, is_clusterer
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.validation import check_is_fitted

from hotops.pq import PQEncoder, PQKMeans


def test_a_pipeline_trains_both_steps():
    encoder = PQEncoder(16, 4, 3)
    pipeline = make_pipeline(encoder, PQKMeans(encoder, 40))
    assert is_clusterer(pipeline)
    with pytest.raises(NotFittedError):
        check_is_fitted(pipeline)

    alone = PQEncoder(16, 4, 3)
    codes = alone.fit_transform(counts())
    expected = PQKMeans(alone, 40).fit_predict(codes)
    assert_same(pipeline.fit_predict(counts()), expected)
    assert_same(pipeline.fit(counts(), np.arange(2000)).predict(counts()), expected)
    assert_same(pipeline[:1].inverse_transform(codes), alone.inverse_transform(codes))


def test_a_clone_is_untrained_but_keeps_a_trained_encoder():
    assert not clone(small_encoder()).is_trained
    kmeans = small_kmeans(tol=0.01, seed=3).fit(small_codes())
    twin = clone(kmeans)
    assert not twin.is_trained and twin.encoder.is_trained
    assert_same_fit(twin.fit(small_codes()), kmeans)


def assert_uses_one_encoder(pipeline, rows, m=4):
    alone = PQEncoder(16, m, 3)
    codes = alone.fit_transform(rows)
    assert_same(pipeline[-1].encoder.codewords, alone.codewords)
    assert_same_fit(pipeline[-1], PQKMeans(alone, 40).fit(codes))
    assert_same(pipeline.predict(rows), pipeline[-1].predict(codes))


@pytest.mark.parametrize("trained", [False, True])
def test_a_cloned_pipeline_uses_its_own_encoder(trained):
    encoder = PQEncoder(16, 4, 3)
    original = make_pipeline(encoder, PQKMeans(encoder, 40))
    if trained:
        original.fit(counts(seed=1))
    twins = clone(original), clone(clone(original)).set_params(pqencoder__m=2)
    for twin, m in zip(twins, (4, 2), strict=True):
        assert_uses_one_encoder(twin.fit(counts()), counts(), m)
        assert twin[1].encoder is twin[0]
    if trained:
        assert_uses_one_encoder(original, counts(seed=1))
    assert original.fit(counts())[1].encoder is encoder


def test_a_cached_pipeline_uses_the_cached_encoder(tmp_path):
    for _ in range(2):
        encoder = PQEncoder(16, 4, 3).fit(counts(seed=1))
        pipeline = make_pipeline(encoder, PQKMeans(encoder, 40), memory=str(tmp_path))
        assert_uses_one_encoder(pipeline.fit(counts()), counts())
        assert pipeline[1].encoder is pipeline[0]
    assert len(list(tmp_path.rglob("output.pkl"))) == 1


def test_an_encoder_inside_a_column_transformer_is_found():
    encoder = PQEncoder(16, 4, 3).fit(counts(seed=1))
    pipeline = make_pipeline(make_column_transformer((encoder, slice(12))), PQKMeans(encoder, 40))
    assert_uses_one_encoder(pipeline.fit(counts()), counts())


def test_a_grid_search_over_the_encoder():
    def score(pipeline, rows):
        return -np.square(pipeline[0].inverse_transform(pipeline[0].transform(rows)) - rows).mean()

    encoder = PQEncoder(16, 1, 3)
    pipeline = make_pipeline(encoder, PQKMeans(encoder, 40))
    search = GridSearchCV(pipeline, {"pqencoder__m": [4, 2]}, scoring=score, cv=2)
    assert_uses_one_encoder(search.fit(counts()).best_estimator_, counts())
    assert not encoder.is_trained


def test_a_grid_search_over_k():
    def score(pipeline, rows):
        return -pipeline.predict(rows, return_distances=True)[1].mean()

    encoder = small_encoder()
    pipeline = make_pipeline(FrozenEstimator(encoder), PQKMeans(encoder, 1))
    search = GridSearchCV(pipeline, {"pqkmeans__k": [2, 30]}, scoring=score, cv=2)
    best = search.fit(counts()).best_estimator_[-1]
    assert_same_fit(best, small_kmeans(30).fit(small_codes()))


def test_set_params_is_checked():
    with pytest.raises(ValueError, match="but got 'clusters'"):
        small_kmeans().set_params(clusters=3)
    with pytest.raises(ValueError, match="k to be from 1 to 256"):
        PQEncoder(m=4).set_params(k=300).fit(counts())


def test_a_trained_model_can_go_to_another_process(device):
    kmeans = small_kmeans().fit(small_codes(), device=device)
    for twin in (pickle.loads(pickle.dumps(kmeans)), copy.deepcopy(kmeans)):
        assert_same_fit(twin, kmeans)
        assert_same(twin.encoder.codewords, kmeans.encoder.codewords)


def test_modules_hold_a_copy_of_the_model(device):
    kmeans = small_kmeans()
    labels = kmeans.fit_predict(small_codes())
    decoded = kmeans.encoder.inverse_transform(small_codes())
    model = torch.nn.Sequential(kmeans.encoder.as_module(), kmeans.as_module()).to(device)
    kmeans.cluster_centers_[:] = 0
    kmeans.encoder.codewords[:] = 0
    assert list(model.state_dict()) == ["0.codewords", "1.codewords", "1.centers"]
    assert_same(model(torch.from_numpy(counts()).to(device)), labels)
    assert_same(model[0].decode(torch.from_numpy(small_codes()).to(device)), decoded)


def test_modules_follow_a_loaded_state(device):
    first, second = (small_kmeans(seed=seed).fit(small_codes()) for seed in (0, 1))
    module, codes = first.as_module().to(device), torch.from_numpy(small_codes()).to(device)
    assert_same(module(codes), first.predict(codes))
    module.load_state_dict(second.as_module().state_dict())
    assert_same(module(codes), second.predict(codes))


def test_modules_compile_once_for_all_sizes(device):
    kmeans = small_kmeans().fit(small_codes())
    encode, assign = kmeans.encoder.as_module().to(device), kmeans.as_module().to(device)

    def step(rows):
        codes = encode(rows)
        return assign(codes), encode.decode(codes)

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in (50, 2, 777):
            rows = torch.from_numpy(counts(count)).to(device)
            for actual, expected in zip(compiled(rows), step(rows), strict=True):
                assert_same(actual, expected)


def test_a_script_written_for_chelombus(device, tmp_path):
    device = "gpu" if device == "cuda" else device
    encoder = PQEncoder(k=16, m=4, iterations=3)
    assert not encoder.encoder_is_trained
    encoder.fit(X_train=counts(), verbose=0, device=device, n_init=1, random_state=0)
    assert (encoder.is_trained, encoder.og_D, encoder.D_subvector) == (True, 12, 3)
    codes = encoder.transform(X=counts(), verbose=0, device=device)
    assert codes.dtype == encoder.codebook_dtype
    assert_same(encoder.transform(counts(), 0, device), codes)
    assert_same(PQEncoder(16, 4, 3).fit_transform(counts(), 0, device), codes)
    assert_same(
        encoder.inverse_transform(pq_codes=codes, binary=False, round=True),
        encoder.inverse_transform(codes, False, True),
    )

    clusterer = PQKMeans(encoder, k=40, iteration=5, tol=0, verbose=False)
    assert not clusterer.trained
    labels = clusterer.fit_predict(codes, device)
    assert_same(clusterer.fit(X_train=codes, device=device).predict(X=codes), labels)
    clusterer.save(tmp_path / "clusterer.joblib")
    assert_same(PQKMeans.load(tmp_path / "clusterer.joblib").predict(codes, device), labels)


def test_chelombus_positions_are_not_taken_for_y(capsys):
    PQEncoder(16, 4, 1).fit(counts(), 0)
    assert capsys.readouterr().err == ""
    with pytest.raises(ValueError, match="but got 'tpu'"):
        small_kmeans().fit(small_codes(), "tpu")
    with pytest.raises(TypeError, match="memory_budgit"):
        PQEncoder(16, 4).fit(counts(), memory_budgit=1)


def test_modules_stay_exact_under_a_cast(device):
    encoder = PQEncoder(16, 4, 2).fit(counts())
    kmeans = PQKMeans(encoder, 40, 2).fit(encoder.transform(counts()))
    model = torch.nn.Sequential(encoder.as_module(), kmeans.as_module()).to(device, torch.bfloat16)
    labels = model(torch.from_numpy(counts()).to(device, torch.int64))
    assert_same(labels, kmeans.predict(encoder.transform(counts())))


def test_centres_of_an_earlier_training_are_refused(tmp_path):
    encoder = PQEncoder(16, 4, 2)
    codes = encoder.fit_transform(counts())
    kmeans = PQKMeans(encoder, 40, 2)
    labels = kmeans.fit_predict(codes)
    encoder.fit(counts(seed=1))
    for call in (lambda: kmeans.predict(codes), lambda: kmeans.save(tmp_path / "model")):
        with pytest.raises(ValueError, match="trained again"):
            call()
    encoder.fit(counts())
    assert_same(kmeans.predict(codes), labels)


def test_fit_transform_checks_out_before_it_trains():
    encoder = PQEncoder(16, 4, 2)
    with pytest.raises(ValueError, match="out has 5 rows"):
        encoder.fit_transform(counts(), out=np.empty((5, 4), np.uint8))
    assert not encoder.is_trained


def test_chelombus_options_are_honoured_or_refused():
    def codes(seed=0, **options):
        return PQEncoder(16, 4, 3, seed=seed).fit_transform(counts(), verbose=0, **options)

    assert_same(codes(random_state=7, n_init="auto", algorithm="lloyd"), codes(seed=7))
    assert_same(codes(seed=7, random_state=None), codes(seed=7))
    drawn = [codes(random_state=np.random.RandomState(seed)) for seed in (1, 1, 2)]
    assert_same(drawn[0], drawn[1])
    assert not np.array_equal(drawn[0], drawn[2])
    with pytest.raises(ValueError, match="n_init"):
        codes(n_init=10)
