"""The estimators on a process group, against one process over all the rows."""

import copy
import itertools
import pickle
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from ranks import World, each_world

from hotops.pq import KMeans, PQEncoder, PQKMeans, _seeding, _train_encoder, _train_float_kmeans
from hotops.pq._io.checkpoint import Checkpoint

ROWS = 1500
QUIET = {"verbose": 0, "device": "cpu"}


def _rows():
    random = np.random.default_rng(0)
    means = random.uniform(0, 20, (30, 12))
    return random.poisson(means[random.integers(30, size=ROWS)]).astype(np.int16)


def _rare_pieces():
    """Most rows are alike, so a small sample leaves codewords dead that must be revived."""
    rows = np.full((ROWS, 12), -0.0, np.float32)
    rows[::25] = np.random.default_rng(1).integers(-2, 3, (ROWS // 25, 12))
    return rows


def _encoder():
    return PQEncoder.from_codewords(np.random.default_rng(1).integers(20, size=(4, 16, 3)))


def _codes():
    return _encoder().transform(_rows(), **QUIET)


def _splits(size):
    """The ends of all shards but the last: uneven, with an empty first, middle or last shard."""
    return {1: [[]], 2: [[1], [0], [ROWS]], 3: [[7, 900], [0, 40], [600, 600], [ROWS, ROWS]]}[size]


def _own(table, split=None):
    return np.split(table, split or _splits(dist.get_world_size())[0])[dist.get_rank()]


def _facts(model):
    if isinstance(model, PQEncoder):
        decoded = model.inverse_transform(np.zeros((1, model.m), np.uint8), device="cpu")
        return model.codewords.tobytes(), model.n_iter_, decoded.dtype
    arrays = model.cluster_centers_.tobytes(), model.cluster_sizes_.tobytes()
    return *arrays, model.inertia_, model.history_, model.stop_reason_


def _forms(shard, device):
    """The ranks give the same shard in different forms, and read it in different steps."""
    forms = [shard, torch.from_numpy(shard).to(device), lambda: iter(np.array_split(shard, 3))]
    forms = itertools.cycle(zip(forms, (0, 211, 97), strict=True))
    return itertools.islice(forms, dist.get_rank(), None)


def _fit_encoders(world):
    group = dist.group.WORLD
    revival = mock.Mock(wraps=_train_encoder._worst_pieces)
    with (
        mock.patch.object(_seeding, "_SAMPLE_ROWS", 100),
        mock.patch.multiple(_train_encoder, _REVIVAL_PIECES=8, _worst_pieces=revival),
    ):
        rescaled = (_rows() + np.int64(2**40), 2), (_rows() * 1e30, 1)
        uneven = _rows()[:, :10], 1
        for rows, iterations in (_rows(), 0), (_rows(), 3), (_rare_pieces(), 4), *rescaled, uneven:
            expected = PQEncoder(16, 4, iterations, seed=5)
            codes = expected.fit_transform(rows, **QUIET)
            for turn, split in enumerate(_splits(world.size)):
                shard = _own(rows, split)
                shard = shard if len(shard) else np.empty(shard.shape)
                data, batch = next(itertools.islice(_forms(shard, world.device), turn, None))
                encoder = PQEncoder(16, 4, iterations, seed=5, process_group=group)
                own = encoder.fit_transform(data, verbose=0, device=world.device, batch_size=batch)
                assert _facts(encoder) == _facts(expected)
                assert own.tolist() == _own(codes, split).tolist()
    assert revival.called


def _fit_clusterers(world):
    group, codes = dist.group.WORLD, _codes()
    # The last rank's budget cuts the histogram into blocks.
    budget = 100_000 if dist.get_rank() == world.size - 1 else None
    for table, settings, options in [
        (codes, {"k": 40, "iteration": 0}, {}),
        (codes, {"k": 40, "tol": 0.05, "seed": 9}, {"method": "tree"}),
        (codes, {"k": 400, "iteration": 2}, {"method": "dense", "memory_budget": budget}),
        (codes % 2, {"k": 30, "iteration": 3, "empty_clusters": "reseed"}, {}),
        (codes, {"k": 30, "iteration": 3, "empty_clusters": "reseed"}, {}),
    ]:
        # Equal codewords make distinct codes tie, which empties clusters.
        encoder = PQEncoder.from_codewords(_encoder().codewords[:, np.arange(16) % 3])
        encoder = encoder if "empty_clusters" in settings else _encoder()
        expected = PQKMeans(encoder, **settings)
        labels = expected.fit_predict(table, device="cpu")
        assert "empty_clusters" not in settings or expected.history_[0].empty_clusters > 0
        for turn, split in enumerate(_splits(world.size)):
            forms = _forms(_own(table, split), world.device)
            data, batch = next(itertools.islice(forms, turn, None))
            kmeans = PQKMeans(encoder, **settings)
            own = kmeans.fit_predict(
                data, process_group=group, device=world.device, batch_size=batch, **options
            )
            assert _facts(kmeans) == _facts(expected)
            assert own.tolist() == _own(labels, split).tolist()
            assert kmeans.labels_ is own


def _fit_float_centres(world):
    for table, settings in [
        (_rows(), {}),
        (_rows(), {"metric": "cosine"}),
        (_rows() + np.int64(2**40), {}),
        (_rare_pieces(), {}),
        (_codes(), {"encoder": _encoder()}),
    ]:
        with mock.patch.object(_train_float_kmeans, "sample_size", lambda count: 100):
            expected = KMeans(10, 3, **settings).fit(table, device="cpu")
            for turn, split in enumerate(_splits(world.size)):
                forms = _forms(_own(table, split), world.device)
                data, batch = next(itertools.islice(forms, turn, None))
                kmeans = KMeans(10, 3, process_group=dist.group.WORLD, **settings)
                own = kmeans.fit_predict(data, device=world.device, batch_size=batch)
                assert _facts(kmeans) == _facts(expected)
                assert own.tolist() == _own(expected.labels_, split).tolist()


def _cases():
    return [
        (lambda **group: PQEncoder(16, 4, 4, **group), _rows()),
        (lambda **group: PQKMeans(_encoder(), 40, 4, 0, **group), _codes()),
        (lambda **group: KMeans(20, 4, tol=0, **group), _rows()),
    ]


def _resume(world, folder):
    """A checkpoint has the same bytes for any sharding, so each can resume another's."""
    group, rank, save = dist.group.WORLD, dist.get_rank(), Checkpoint.save
    saves = []

    def fail_at_the_third(*arguments):
        saves.append(None)
        if len(saves) == 3 and rank == 0:
            raise OSError("full")
        save(*arguments)

    for number, (make, table) in enumerate(_cases()):
        paths = [folder / f"{number}-{rank}-{name}" for name in ("alone", "together")]
        expected = make().fit(table, checkpoint=paths[0], device="cpu")
        options = {"checkpoint": paths[1], "device": world.device}
        saves.clear()
        model = make(process_group=group)
        with mock.patch.object(Checkpoint, "save", fail_at_the_third):
            with pytest.raises((OSError, RuntimeError), match="full"):
                model.fit(_own(table), **options)
            assert not model.is_trained
            with pytest.raises((ValueError, RuntimeError), match="a fit on other data"):
                model.fit(_own(table[::-1]), **options)
            model.fit(_own(table, _splits(world.size)[-1]), **options)
        assert len(saves) == 3 + 2
        assert _facts(model) == _facts(expected)
        assert (
            paths[1].read_bytes() == paths[0].read_bytes() if rank == 0 else not paths[1].exists()
        )


def _match_one_process(world, folder):
    _fit_encoders(world)
    _fit_clusterers(world)
    _fit_float_centres(world)
    _resume(world, folder)
    # Also for a group that carries no CPU tensors.
    for make, table in _cases():
        model = make().fit(_own(table), device="cpu", process_group=dist.group.WORLD)
        assert _facts(model) == _facts(make().fit(table, device="cpu"))


@each_world
def test_ranks_give_the_bits_of_one_process(world, tmp_path):
    world.run(_match_one_process, tmp_path)


def _fail(world):
    group, odd = dist.group.WORLD, dist.get_rank() == 1
    rows, codes = _own(_rows()).astype(np.float32), _own(_codes())
    reads = itertools.count()

    def refused(message, call, *arguments, **options):
        with pytest.raises((OSError, RuntimeError, TypeError, ValueError), match=message):
            call(*arguments, device="cpu", process_group=group, **options)

    def spoilt(table, value):
        table = table.copy()
        table[5, 1] = value if odd else table[5, 1]
        return table

    def vanishing():
        if next(reads) == 3 and odd:
            raise OSError("the disk is gone")
        return [codes]

    encoder, kmeans = PQEncoder(16, 4), PQKMeans(_encoder(), 40)
    refused("row 5 of X holds nan", encoder.fit, spoilt(rows, np.nan))
    refused("row 5 holds 16", kmeans.fit, spoilt(codes, 16))
    refused("the disk is gone", kmeans.fit, vanishing)
    refused("one-shot iterator", encoder.fit, iter([rows]) if odd else rows)
    refused("disagree on the width of X", encoder.fit, rows[:, :8] if odd else rows)
    refused("disagree on the width of X", encoder.fit, rows[:, :11] if odd else rows)
    named = pd.DataFrame(rows, columns=list("abcdefghijkl"))
    refused("each rank's X .* 'l' in place of 'a'", encoder.fit, named.iloc[:, :: -1 if odd else 1])
    refused("disagree on seed", PQEncoder(16, 4, seed=int(odd)).fit, rows)
    refused("disagree on tol", PQKMeans(_encoder(), 40, tol=odd / 2).fit, codes)
    refused("disagree on checkpointing", kmeans.fit, codes, checkpoint="file" if odd else None)
    other = PQEncoder.from_codewords(_encoder().codewords + odd)
    refused("disagree on codewords", PQKMeans(other, 40).fit, codes)
    refused("disagree on estimator", *((encoder.fit, rows) if odd else (kmeans.fit, codes)))
    refused("too small for one row", kmeans.fit, codes, memory_budget=9 if odd else None)
    refused("out has", kmeans.fit_predict, codes, out=np.empty(len(codes) + odd, np.int32))
    refused("out has", encoder.fit_transform, rows, out=np.empty((len(rows) + odd, 4), np.uint8))
    refused("k = 40 rows to fit on, but got 6", kmeans.fit, codes[:2])
    refused("k = 16 rows to fit on, but got 0", encoder.fit, rows[:0])
    assert not encoder.is_trained and not kmeans.is_trained

    # The ranks are still in step, and a group may leave some of them out.
    pair = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        with pytest.raises(TypeError, match="that this rank belongs to"):
            kmeans.fit(codes, process_group=pair)
    else:
        kmeans.fit(codes, device="cpu", process_group=pair)
        assert _facts(kmeans) == _facts(PQKMeans(_encoder(), 40).fit(_codes()[7:], device="cpu"))


def test_a_fault_on_one_rank_is_an_error_on_all():
    World(3).run(_fail)


def _store_and_copy(world, folder):
    group, path = dist.group.WORLD, folder / str(dist.get_rank())
    for make, table in _cases():
        model = make(process_group=group).fit(_own(table), device="cpu")
        model.save(path)
        for restored in type(model).load(path), pickle.loads(pickle.dumps(model)):
            assert (_facts(restored), restored.process_group) == (_facts(model), None)
        for twin in copy.copy(model), copy.deepcopy(model):
            assert (_facts(twin), twin.process_group) == (_facts(model), group)
        clone = make(process_group=group).__sklearn_clone__()
        assert _facts(clone.fit(_own(table), device="cpu")) == _facts(model)
    assert copy.deepcopy(model).cluster_centers_ is not model.cluster_centers_


def test_trained_estimators_save_pickle_and_clone(tmp_path):
    World(2).run(_store_and_copy, tmp_path)


def _reduced_bytes(world):
    def reduced(model, table):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            model.fit(_own(table), device="cpu", process_group=dist.group.WORLD)
        return sum(call.args[0].nbytes for call in all_reduce.call_args_list)

    encoder = [reduced(PQEncoder(16, 4, limit), _rows()) for limit in (1, 2)]
    kmeans = [reduced(PQKMeans(_encoder(), 40, limit), _codes()) for limit in (1, 2)]
    return encoder[1] - encoder[0], kmeans[1] - kmeans[0]


def test_an_iteration_exchanges_the_documented_bytes():
    k, m, width, clusters = 16, 4, 12, 40
    expected = 8 * k * (width + m) + 4 * m, 4 * clusters * m * k + 16
    assert World(2).run(_reduced_bytes) == [expected] * 2
