"""AdamW with the rest of a training script: checkpoints, schedulers, scalers, graphs, Trainer."""

import copy
import io

import pytest
import torch
import transformers
from adamw_runs import (
    assert_matches,
    assert_same_bits,
    copies_of,
    make_params,
    params_of,
    run,
    set_gradients,
)
from torch import nn

from hotops.optim import AdamW, CombinedOptimizer, SparseRowAdam


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), "cpu")


def resumed(optimizer, kind, **options):
    other = kind(copies_of(params_of(optimizer)), **options)
    other.load_state_dict(through_a_file(optimizer.state_dict()))
    return other


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_resumed_or_copied_run_equals_an_unbroken_one(device, dtype):
    first = AdamW(make_params(device, dtype), 0.01, amsgrad=True, max_grad_norm=1.0)
    run(first, range(2))
    others = [resumed(first, AdamW, max_grad_norm=1.0), copy.deepcopy(first)]
    run(first, range(2, 4))
    for other in others:
        assert_same_bits(run(other, range(2, 4)), first)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}, {"amsgrad": True}])
@pytest.mark.parametrize("kinds", [(AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW)])
def test_state_dicts_load_into_and_from_torchs(device, kinds, options):
    first = run(kinds[0](make_params(device), 0.02, **options), range(2))
    second = resumed(first, kinds[1])
    assert second.state_dict()["param_groups"] == first.state_dict()["param_groups"]
    assert_matches(run(second, range(2, 4)), run(first, range(2, 4)))


def test_loading_keeps_the_rates_tensors(device):
    def make(lr):
        return AdamW([{"params": [p]} for p in make_params(device)[:3]], lr)

    saved = make(0.5).state_dict()
    saved["param_groups"][2]["lr"] = 0.25
    lr = torch.tensor(1.0, device=device)
    optimizer = make(lr)
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] is lr
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.5, 0.5, 0.25]


def test_a_state_of_another_shape_is_refused(device):
    optimizer = AdamW(make_params(device, shapes=[(4,)]))
    optimizer.load_state_dict(run(AdamW(make_params(device, shapes=[(3,)])), [0]).state_dict())
    with pytest.raises(RuntimeError, match=r"expected exp_avg to be Float \[4\]"):
        run(optimizer, [1])


@pytest.mark.parametrize("as_tensor", [False, True])
def test_groups_and_a_scheduler_that_also_cycles_beta1(device, as_tensor):
    def trained(kind, rate):
        params = make_params(device)
        optimizer = kind(params[:4], rate(0.1))
        optimizer.add_param_group({"params": params[4:], "lr": rate(0.1), "weight_decay": 0.5})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=8)
        for step in range(6):
            run(optimizer, [step])
            scheduler.step()
        return optimizer

    rate = (lambda lr: torch.tensor(lr, device=device)) if as_tensor else float
    assert_matches(trained(AdamW, rate), trained(torch.optim.AdamW, float))


def test_a_closure_and_zero_grad(device):
    p = nn.Parameter(torch.ones(3, device=device))
    optimizer = AdamW([p], 0.5, weight_decay=0)
    assert optimizer.step(lambda: p.sum().backward() or "loss") == "loss"
    assert p.tolist() == pytest.approx([0.5] * 3)
    optimizer.zero_grad(set_to_none=False)
    assert p.grad.tolist() == [0] * 3
    optimizer.zero_grad()
    assert p.grad is None


@pytest.mark.parametrize("unscales_first", [False, True])
def test_grad_scaler_unscales_clips_and_skips(device, unscales_first):
    optimizer = AdamW(make_params(device), 0.01, max_grad_norm=1.0)
    scaler = torch.amp.GradScaler(device)
    scaler.scale(torch.ones((), device=device))
    for step in range(4):
        set_gradients(params_of(optimizer), step, torch.inf if step == 1 else scaler.get_scale())
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    expected = run(AdamW(make_params(device), 0.01, max_grad_norm=1.0), [0, 2, 3])
    assert_same_bits(optimizer, expected)
    assert optimizer.grad_norm == expected.grad_norm


def test_in_a_combined_optimizer_another_ones_overflow_skips_the_step(device):
    table = nn.Embedding(5, 4, sparse=True, device=device)
    p = nn.Parameter(torch.ones(4, device=device))
    optimizer = CombinedOptimizer(
        [AdamW([p], 0.5, weight_decay=0), SparseRowAdam(table.parameters())]
    )
    scaler = torch.amp.GradScaler(device)
    for factor, expected in [(torch.inf, 1.0), (1.0, 0.5)]:
        rows = table(torch.tensor([1], device=device))
        scaler.scale(p.sum() + factor * rows.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        assert p.tolist() == pytest.approx([expected] * 4)


def test_a_step_never_waits_for_the_gpu(cuda):
    optimizer = AdamW(make_params(cuda), torch.tensor(0.1, device=cuda), max_grad_norm=1.0)
    set_gradients(params_of(optimizer), 0)
    scaler = torch.amp.GradScaler(cuda)
    scaler.scale(torch.ones((), device=cuda))
    torch.cuda.set_sync_debug_mode("error")
    try:
        scaler.step(optimizer)
        scaler.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(state["step"] == 1 for state in optimizer.state.values())


def test_a_cuda_graph_follows_a_scheduler(cuda):
    def trained(captures):
        params = make_params(cuda, torch.bfloat16)
        optimizer = AdamW(params, torch.tensor(0.1, device=cuda), max_grad_norm=1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        run(optimizer, [0])
        graph = torch.cuda.CUDAGraph()
        if captures:
            with torch.cuda.graph(graph):
                optimizer.step()
        for factor in (2.0, -3.0, 0.5):
            for p in params:
                p.grad *= factor
            graph.replay() if captures else optimizer.step()
            scheduler.step()
        return optimizer

    captured, eager = trained(True), trained(False)
    assert_same_bits(captured, eager)
    assert captured.grad_norm == eager.grad_norm


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_captures_that_would_replay_wrongly_are_refused(cuda):
    optimizer = AdamW(make_params(cuda))
    set_gradients(params_of(optimizer), 0)
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for message in ("take one step before", "present learning rate"):
        with pytest.raises(RuntimeError, match=message), torch.cuda.graph(torch.cuda.CUDAGraph()):
            optimizer.step()
        optimizer.step()


def test_a_compiled_function_can_step(device):
    optimizer = AdamW(make_params(device))
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for index in range(2):
        set_gradients(params_of(optimizer), index)
        step()
    assert_same_bits(optimizer, run(AdamW(make_params(device)), range(2)))


def test_trainer_clips_or_leaves_it_and_resumes_from_torchs_checkpoint(device, tmp_path):
    ids = torch.randint(32, (12, 8))

    def trained(name, kind, trainers_norm, resume=None, **options):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
        arguments = transformers.TrainingArguments(
            tmp_path / name,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=3,
            max_grad_norm=trainers_norm,
            use_cpu=device == "cpu",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            transformers.LlamaForCausalLM(config),
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in ids],
            optimizer_cls_and_kwargs=(kind, {"lr": 0.01, "eps": 1e-4, **options}),
        )
        trainer.train(resume and str(tmp_path / resume / "checkpoint-2"))
        return trainer.model.state_dict()

    expected = trained("torch", torch.optim.AdamW, 0.1)
    torch.testing.assert_close(trained("ours", AdamW, 0, max_grad_norm=0.1), expected)
    torch.testing.assert_close(trained("from torch", AdamW, 0.1, "torch"), expected)
    torch.testing.assert_close(trained("to torch", torch.optim.AdamW, 0.1, "ours"), expected)
