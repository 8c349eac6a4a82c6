import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import World, each_world
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from hotops.ngram import (
    CombinedOptimizer,
    Engram,
    NGramEmbedding,
    NGramHasher,
    SparseRowAdam,
    clip_grad_norm_,
    prepare_distributed,
)

VOCAB, WIDTH, HEAD_DIM = 50, 16, 8
TABLE = "engram.embedding.weight"
# An eps this large keeps Adam from magnifying rounding, and makes it see the gradient's scale.
ADAM = {"lr": 0.02, "eps": 1e-3}
MAX_NORM = 0.05
STEPS, MICROBATCHES, SEQUENCES = 3, 2, 5
# Where each rank's sequences end, by world size and turn: uneven, and at times none.
CUTS = {1: [[], []], 2: [[1], [5]], 3: [[0, 2], [3, 4]]}


def make_embedding(group=None, head_dim=HEAD_DIM, seed=0, **options):
    hasher = NGramHasher(VOCAB, heads=2, table_size=14, seed=seed)  # 17 + 19 + 23 + 29 rows
    return NGramEmbedding(hasher, head_dim, **{"sparse": True} | options, process_group=group)


class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.tokens = torch.nn.Embedding(VOCAB, WIDTH)
        self.engram = Engram(make_embedding(**options), WIDTH)
        self.head = torch.nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        hidden = self.tokens(ids)
        logits = self.head(hidden + self.engram(hidden, ids))
        return -logits.log_softmax(2).gather(2, ids.flip(1)[..., None]).sum() / 100


def make_model(device="cpu", **options):
    torch.manual_seed(0)
    first_weights = Model().state_dict()
    model = Model(**options)
    model.load_state_dict(first_weights)
    return model.to(device)


def make_optimizer(model, **options):
    table = model.get_parameter(TABLE)
    others = [p for p in model.parameters() if p is not table]
    return CombinedOptimizer(
        [torch.optim.AdamW(others, **ADAM), SparseRowAdam([table], **ADAM, **options)]
    )


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCAB, (MICROBATCHES, SEQUENCES, 4), generator=generator)


def train(model, optimizer, steps, device="cpu", no_sync=contextlib.nullcontext):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    norms = []
    for step in steps:
        for turn, ids in enumerate(batch(step).to(device)):
            with no_sync() if turn == 0 else contextlib.nullcontext():
                (size * model(ids.tensor_split(CUTS[size][(step + turn) % 2])[rank])).backward()
        norms.append(float(clip_grad_norm_(model.parameters(), MAX_NORM)))
        optimizer.step()
        optimizer.zero_grad()
    return norms


def train_with_torch_alone():
    """One process, a dense table, and torch's clipping and optimizers."""
    model = make_model(sparse=False)
    table = model.get_parameter(TABLE)
    dense = torch.optim.AdamW([p for p in model.parameters() if p is not table], **ADAM)
    sparse = torch.optim.SparseAdam([table], **ADAM)
    norms = []
    for step in range(STEPS):
        model(batch(step).flatten(0, 1)).backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)))
        table.grad = table.grad.to_sparse(1)
        dense.step()
        sparse.step()
        model.zero_grad()
    assert min(norms) > MAX_NORM
    return norms, model.state_dict()


def whole(tensor):
    """Without DTensor's own collectives, not all of which gloo has on a GPU."""
    if not hasattr(tensor, "to_local"):
        return tensor
    blocks = [None] * dist.get_world_size()
    dist.all_gather_object(blocks, tensor.to_local().cpu())
    return torch.cat(blocks)


def weights_of(model):
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


def wrap(model, wrapper, device):
    """Returns the model to call, and its no_sync."""
    tables = prepare_distributed(model)
    if wrapper == "ddp":
        wrapped = DistributedDataParallel(model)
        return wrapped, wrapped.no_sync
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, device)
    for module in (model.engram, model):
        fully_shard(module, mesh=mesh, ignored_params=tables)
    return model, contextlib.nullcontext


def _train_in_every_way(world):
    ways = {
        "sharded": {"group": dist.group.WORLD},
        "unsharded": {},
        "in host memory": {"pin_memory": True},
    }
    has_fsdp = world.device == "cpu" or world.backend == "nccl"
    results = {}
    for wrapper in ["ddp", "fsdp"] if has_fsdp else ["ddp"]:
        for name, options in ways.items():
            model = make_model(world.device, **options)
            if name != "sharded":  # Rank 0's table must prevail.
                model.get_parameter(TABLE).data += dist.get_rank()
                prepare_distributed(model)  # A second call does no harm.
            wrapped, no_sync = wrap(model, wrapper, world.device)
            norms = train(wrapped, make_optimizer(model), range(STEPS), world.device, no_sync)
            results[f"{name} under {wrapper}"] = norms, weights_of(model)
    return results


@each_world
def test_training_gives_the_single_process_result(world):
    expected = train_with_torch_alone()
    first, *others = world.run(_train_in_every_way)
    torch.testing.assert_close(first, dict.fromkeys(first, expected), rtol=1e-4, atol=1e-4)
    for other in others:
        for way, (_, weights) in other.items():
            torch.testing.assert_close(weights, first[way][1], rtol=0, atol=0)


def _look_up(world):
    rank, group, device = dist.get_rank(), dist.group.WORLD, world.device
    is_last = rank == world.size - 1
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        sharded = make_embedding(group, device=device, dtype=dtype)
        table = whole(sharded.state_dict()["weight"]).to(device)
        assert len(table.cpu().double().unique(dim=0)) == 88
        for length in (0, 7 * rank, 9 + rank):
            ids = torch.randint(VOCAB, (2, length), device=device)
            mask = ids % 5 > 0
            for arguments in (
                {"input_ids": ids},
                {"input_ids": ids.masked_fill(~mask, -100), "mask": mask},
                {"input_ids": ids, "history": ids.new_ones(2, 2)},
                {"input_ids": ids, "cu_seqlens": ids.new_tensor([0, length // 2, 2 * length])},
            ):
                output = sharded(**arguments)
                assert torch.equal(output, table[sharded.hasher(**arguments)].flatten(2))
                sharded.zero_grad()
                output.sum().backward()
                lookups = sharded.hasher(**arguments).flatten().bincount(minlength=88).float()
                dist.all_reduce(lookups)
                expected = (lookups / world.size).to(dtype).chunk(world.size)[rank]
                torch.testing.assert_close(sharded.weight.grad.to_dense()[:, 0], expected)

    ids = torch.ones(2, 3, dtype=torch.int64, device=device)
    for bad, cause in [
        ({"input_ids": ids * VOCAB}, "IndexError"),
        ({"input_ids": -ids}, "IndexError"),
        ({"history": ids[:, :2] * VOCAB}, "IndexError"),
        ({"cu_seqlens": ids.new_tensor([0, 4, 2, 6])}, "cu_seqlens"),
        ({"input_ids": ids.float()}, "input_ids"),
    ]:
        with pytest.raises((IndexError, ValueError, TypeError, RuntimeError)) as failure:
            sharded(**{"input_ids": ids} | (bad if is_last else {}))
        assert cause in failure.exconly()
        assert is_last or f"rank {world.size - 1} failed" in str(failure.value)
    layer, hidden = Engram(sharded, WIDTH, device=device), torch.ones(2, 3, WIDTH, device=device)
    with pytest.raises((ValueError, RuntimeError), match="expected mask to have the shape"):
        layer(hidden, ids, mask=ids[:1] if is_last else ids)
    assert torch.equal(sharded(ids), table[sharded.hasher(ids)].flatten(2))


@each_world
def test_a_lookup_is_exact_and_one_ranks_bad_input_fails_all(world):
    world.run(_look_up)


def _give_one_rank_bad_input(world):
    is_last = dist.get_rank() == world.size - 1
    ids = torch.ones(2, 3, dtype=torch.int64, device=world.device)
    hidden = torch.ones(2, 3, WIDTH, device=world.device)
    tables = [{}, {"pin_memory": True}]
    if world.device == "cpu":  # On a GPU, a dense table's bad id is a device assertion.
        tables.append({"sparse": False})
    for options in tables:
        layer = Engram(make_embedding(**options), WIDTH).to(world.device)
        prepare_distributed(layer)
        for bad, cause in [
            ({"input_ids": ids * VOCAB}, "IndexError"),
            ({"mask": ids[:1]}, "expected mask to have the shape"),
        ]:
            with pytest.raises((IndexError, ValueError, RuntimeError)) as failure:
                layer(hidden, **{"input_ids": ids} | (bad if is_last else {}))
            assert cause in failure.exconly()
            assert is_last or f"rank {world.size - 1} failed" in str(failure.value)
        if is_last:
            with torch.no_grad():
                layer(hidden, ids)  # One rank may evaluate alone.
        # It needs a name: if a gloo thread frees it during the backward pass, torch deadlocks.
        parallel = DistributedDataParallel(layer)
        checkpoint(parallel, hidden, ids, use_reentrant=False).sum().backward()
        assert layer.embedding.weight.grad is not None


@each_world
def test_one_ranks_bad_input_to_an_unsharded_table_fails_all(world):
    world.run(_give_one_rank_bad_input)


def _resume(model, optimizer, folder):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def _save(model, optimizer, folder):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder)


def _take_one_step(world, folder, step, wrapper):
    for rowwise in (False, True):
        model = make_model(world.device, group=dist.group.WORLD)
        wrapped, no_sync = wrap(model, wrapper, world.device)
        optimizer = make_optimizer(model, rowwise=rowwise)
        _resume(wrapped, optimizer, folder / f"{rowwise}-{step}")
        train(wrapped, optimizer, [step], world.device, no_sync)
        _save(wrapped, optimizer, folder / f"{rowwise}-{step + 1}")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@each_world
def test_a_checkpoint_moves_between_world_sizes(world, tmp_path):
    """One process, then this world, then on the CPU another, and one process again."""
    worlds = [(world, "ddp")]
    if world.device == "cpu":
        worlds.append((World(5 - world.size), "fsdp"))
    last = len(worlds) + 1
    unbroken = {}
    for rowwise in (False, True):
        model = make_model()
        optimizer = make_optimizer(model, rowwise=rowwise)
        train(model, optimizer, [0])
        _save(model, optimizer, tmp_path / f"{rowwise}-1")
        train(model, optimizer, range(1, last + 1))
        unbroken[rowwise] = model.state_dict(), optimizer.state_dict()["state"]
    for step, (each, wrapper) in enumerate(worlds, 1):
        each.run(_take_one_step, tmp_path, step, wrapper)
    for rowwise, (weights, moments) in unbroken.items():
        model = Model(seed=1)
        optimizer = make_optimizer(model, rowwise=rowwise)
        _resume(model, optimizer, tmp_path / f"{rowwise}-{last}")
        train(model, optimizer, [last])
        torch.testing.assert_close(model.state_dict(), weights, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(optimizer.state_dict()["state"], moments, rtol=1e-3, atol=1e-7)


def _misuse(world):
    group, rank = dist.group.WORLD, dist.get_rank()
    ids = torch.ones(1, 3, dtype=torch.int64)
    for options, cause in [
        ({"head_dim": 8 * rank}, "disagree on head_dim"),
        ({"seed": rank}, "disagree on the checksum of multipliers"),
        ({"sparse": False}, "needs sparse=True"),
        ({"pin_memory": True}, "pin_memory"),
    ]:
        with pytest.raises(ValueError, match=cause):
            make_embedding(group, **options)
    with pytest.raises(ValueError, match="disagree on the checksum of multipliers"):
        prepare_distributed(Model(seed=rank))
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(ValueError, match="sharded over all 2 ranks"):
        prepare_distributed(Model(group=alone))

    sharded = make_embedding(group)
    with torch.set_grad_enabled(rank == 0), pytest.raises(ValueError, match="needing_a_gradient"):
        sharded(ids)
    with pytest.raises(ValueError, match="whole table's 88 rows"):
        sharded.load_state_dict(sharded.state_dict() | {"weight": sharded.weight})
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(sharded(ids).sum()).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(SparseRowAdam(sharded.parameters()))
    with pytest.raises(ValueError, match="disagree on dtype"):
        sharded.to([torch.float32, torch.bfloat16][rank])(ids)

    for model in (Model(), Model(group=group)):
        with pytest.raises(RuntimeError, match="prepare_distributed"):
            DistributedDataParallel(model)(ids)
    prepared = Model()
    prepare_distributed(prepared)
    for model in (Model(), prepared, Model(group=group)):
        with pytest.raises(RuntimeError, match="prepare_distributed"):
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))(ids)


def test_misuse_is_an_error_on_every_rank():
    World(2).run(_misuse)


def _change_a_prepared_table(world):
    ids = batch(0)[dist.get_rank()]
    alone = make_model()
    (alone(batch(0).flatten(0, 1)) / world.size).backward()

    def assert_averaged(wrapped, model):
        wrapped(ids).backward()
        gradients = (each.get_parameter(TABLE).grad.to_dense() for each in (model, alone))
        torch.testing.assert_close(*gradients)

    for wrapper in ("ddp", "fsdp"):
        model = make_model()
        table = model.get_parameter(TABLE).requires_grad_(False)
        wrapped, _ = wrap(model, wrapper, "cpu")
        assert not table.requires_grad
        table.requires_grad_()
        assert_averaged(wrapped, model)

    model = make_model()
    prepare_distributed(model)
    twin = copy.deepcopy(model)
    model.load_state_dict(make_model().state_dict(), assign=True)
    for changed in (model, twin):
        with pytest.raises(RuntimeError, match="prepare_distributed"):
            DistributedDataParallel(changed)(ids)
        assert_averaged(wrap(changed, "ddp", "cpu")[0], changed)


def test_a_table_that_is_thawed_copied_or_replaced_is_averaged_or_refused():
    World(2).run(_change_a_prepared_table)


def _start_on_meta_with_an_empty_shard(world):
    hasher = NGramHasher(VOCAB, orders=(2,), heads=1, table_size=2)
    sharded = NGramEmbedding(hasher, 4, sparse=True, process_group=dist.group.WORLD, device="meta")
    sharded.to_empty(device="cpu").reset_parameters()
    assert len(sharded.weight) == [1, 1, 0][dist.get_rank()]
    table = torch.arange(8.0).view(2, 4)
    sharded.load_state_dict(sharded.state_dict() | {"weight": table}, assign=True)
    ids = torch.arange(9)[None]
    output = torch.compile(sharded, backend="aot_eager")(ids)
    assert torch.equal(output, table[hasher(ids)].flatten(2))
    output.sum().backward()
    most_used = hasher(ids).flatten().bincount().max()
    assert clip_grad_norm_(sharded.parameters(), 1.0, "inf") == most_used
    SparseRowAdam(sharded.parameters(), lr=0.5).step()
    torch.testing.assert_close(whole(sharded.state_dict()["weight"]), table - 0.5)


def test_a_table_from_the_meta_device_with_an_empty_shard_compiles_and_trains():
    World(3).run(_start_on_meta_with_an_empty_shard)


def _round_equal_blocks(world):
    sharded = make_embedding(dist.group.WORLD, dtype=torch.bfloat16)
    table = torch.nn.init.ones_(sharded.weight)
    table.grad = torch.ones_like(table).to_sparse(1)
    SparseRowAdam([table], lr=2e-3).step()
    return table.detach()


def test_each_shard_is_rounded_with_its_own_noise():
    assert not torch.equal(*World(2).run(_round_equal_blocks))


def _count_bytes(world):
    """Each rank's distinct rows, and the bytes that it gives to collectives in one step."""
    ids = torch.randint(1000, (2, 64), generator=torch.Generator().manual_seed(dist.get_rank()))
    sent = {}
    for name, group in {"sharded": dist.group.WORLD, "unsharded": None}.items():
        hasher = NGramHasher(1000, table_size=5000)
        embedding = NGramEmbedding(hasher, 16, sparse=True, process_group=group)
        prepare_distributed(embedding)
        with (
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as to_all,
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
        ):
            embedding(ids).sum().backward()
            clip_grad_norm_(embedding.parameters(), 1.0)
        calls = to_all.call_args_list + gather.call_args_list
        sent[name] = sum(call.args[1].nbytes for call in calls)
        sent[name] += sum(call.args[0].nbytes for call in reduce.call_args_list)
    return len(hasher(ids).unique()), sent


def test_the_bytes_exchanged_follow_the_documented_formulas():
    rows, sent = zip(*World(2).run(_count_bytes), strict=True)
    row_bytes = 16 * 4
    assert rows == (2030, 2025)
    assert sum(each["sharded"] for each in sent) == sum(
        count * (8 + 2 * row_bytes) + 16 * 2 + 4 for count in rows
    )
    assert [each["unsharded"] for each in sent] == [max(rows) * (8 + row_bytes) + 12] * 2
