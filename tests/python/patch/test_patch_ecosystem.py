"""A patched model under the tools that people train with."""

import copy

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from patch_models import (
    assert_agree,
    assert_same_step,
    batch,
    build,
    error,
    is_unread,
    ops_called,
    pair,
    patched_copy,
    step,
)
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainingArguments

import hotops


@pytest.fixture
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize(("family", "smoothing"), [("llama", 0.0), ("gpt2", 0.0), ("llama", 0.1)])
def test_trainer_with_gradient_accumulation(family, smoothing, device, tmp_path):
    plain, patched = pair(family)
    start = copy.deepcopy(plain.state_dict())
    inputs = batch(rows=8)
    for row in range(8):  # Unequal counts tell a mean of means from the mean over tokens.
        inputs["labels"][row, :row] = -100
    rows = [{name: inputs[name][row] for name in inputs} | {"unused": "x"} for row in range(8)]
    arguments = TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.5,
        max_grad_norm=0,
        label_smoothing_factor=smoothing,
        use_cpu=device == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )

    def train(model):
        trainer = Trainer(model, arguments, train_dataset=rows)
        loss = trainer.train().training_loss
        prediction = trainer.predict(rows, ignore_keys=["past_key_values", "cache"])
        changes = {name: value.cpu() - start[name] for name, value in model.state_dict().items()}
        return changes | {"loss": torch.tensor(loss), "logits": torch.tensor(prediction[0])}

    ours, theirs = train(patched), train(plain)
    for name in theirs:
        assert error(ours[name], theirs[name]) < 1e-3, name


@pytest.mark.usefixtures("fresh_accelerate")
def test_patch_and_unpatch_under_the_forward_that_accelerate_installs(device):
    plain, patched = pair("llama", device)
    accelerator = Accelerator(mixed_precision="bf16", cpu=device == "cpu")
    plain, patched = accelerator.prepare(plain, patched)
    inputs = batch(device)
    assert is_unread(patched(**inputs).logits)
    hotops.patch(patched, keep_logits=True)
    assert error(patched(**inputs).logits, plain(**inputs).logits) < 0.03
    accelerator.unwrap_model(patched, keep_fp32_wrapper=False)
    accelerator.unwrap_model(plain, keep_fp32_wrapper=False)
    hotops.patch(patched)
    assert is_unread(patched(**inputs).logits)
    hotops.unpatch(patched)
    assert ops_called(lambda: patched(**inputs)) == set()
    assert torch.equal(patched(**inputs).logits, plain(**inputs).logits)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", {"resid_pdrop": 0.2}), ("phi3", {"resid_pdrop": 0.2}), ("gemma3_text", {})],
)
def test_gradient_checkpointing(family, options, reentrant, device):
    whole = patched_copy(build(family, device, **options))
    checkpointed = copy.deepcopy(whole)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    for name, module in checkpointed.named_modules():
        if name.endswith(".0.mlp"):
            module.register_forward_pre_hook(lambda *_: calls.append(1))
    inputs = batch(device)
    del inputs["attention_mask"]  # The hook would keep the padding, and so change the dropout.
    results = []
    for model in (checkpointed, whole):
        torch.manual_seed(1)
        results.append(step(model, inputs))
    assert_agree(*results)
    assert len(calls) == 2


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("phi3", {"target_modules": "all-linear"}),
        ("gemma2", {"target_modules": ["down_proj", "lm_head"]}),
        ("qwen3", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    ],
)
def test_lora(family, options, patch_first, device):
    def adapt(model):
        torch.manual_seed(1)
        config = LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **options)
        return get_peft_model(model, config)

    base = build(family, device, tie_word_embeddings=False)
    patched = adapt(patched_copy(base)) if patch_first else patched_copy(adapt(copy.deepcopy(base)))
    plain = adapt(base)
    inputs = batch(device)
    assert_same_step(patched, plain, inputs)
    assert is_unread(patched(**inputs).logits)
    assert_same_step(*(m.merge_and_unload().requires_grad_() for m in (patched, plain)), inputs)


def test_patch_and_unpatch_inside_a_compiled_wrapper():
    torch.compiler.reset()
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph.code)
        return graph.forward

    compiled = torch.compile(build("llama", num_hidden_layers=1), backend=backend, fullgraph=True)
    inputs = batch()
    expected = step(compiled, inputs)
    hotops.patch(compiled)
    assert_agree(step(compiled, inputs), expected)
    assert ["hotops.apply_rotary" in code for code in graphs] == [False, True]
    hotops.unpatch(compiled)
    assert torch.is_tensor(compiled(**inputs).logits)


@pytest.fixture
def mesh(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    backend = "nccl" if device == "cuda" else "gloo"
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    dist.destroy_process_group()


def _whole(results):
    return {name: t.to_local() if hasattr(t, "to_local") else t for name, t in results.items()}


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("head", ["alone", "with the norm", "in the root"])
def test_fsdp2(head, patch_first, mesh, device):
    plain = build("llama", device)
    model = patched_copy(plain) if patch_first else copy.deepcopy(plain)
    first = model.model.layers[0]
    units = [first.mlp.down_proj, first.post_attention_layernorm, *model.model.layers]
    heads = {"alone": [model.lm_head], "with the norm": [[model.model.norm, model.lm_head]]}
    for unit in [*units, *heads.get(head, []), model]:
        fully_shard(unit, mesh=mesh)
    if not patch_first:
        assert hotops.patch(model).left_alone == {}
    inputs = batch(device)
    expected = step(plain, inputs)
    assert_agree(_whole(step(model, inputs)), expected)
    assert "linear_cross_entropy" in ops_called(lambda: step(model, inputs))
    output = model(**inputs)
    output.loss.backward()
    assert is_unread(output.logits)
    real = inputs.pop("attention_mask").bool()
    torch.testing.assert_close(output.logits[real], plain(**inputs).logits[real])

    # A second loss, alone in the backward pass, must still make FSDP gather the weights.
    second = []
    for each in (model, plain):
        each.zero_grad()
        logits = each(**inputs).logits
        torch.nn.functional.cross_entropy(logits.mT * 2, inputs["input_ids"]).backward()
        second.append(_whole({name: p.grad for name, p in each.named_parameters()}))
    assert_agree(*second)
    logits = model(inputs["input_ids"]).logits
    assert type(logits) is torch.Tensor
    logits.sum().backward()  # Only then does the root shard its parameters again.

    hotops.unpatch(model)
    assert isinstance(model, FSDPModule)
    inputs["attention_mask"] = real
    assert ops_called(lambda: assert_agree(_whole(step(model, inputs)), expected)) == set()


def test_a_compiled_model_whose_head_fsdp2_shards(mesh, device):
    torch.compiler.reset()
    plain, model = pair("llama", device, num_hidden_layers=0)
    fully_shard([model.model.norm, model.lm_head], mesh=mesh)
    compiled = torch.compile(fully_shard(model, mesh=mesh), backend="eager")
    inputs = batch(device) | {"use_cache": False}
    assert_agree(_whole(step(compiled, inputs)), step(plain, inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert is_unread(compiled(**inputs).logits)


@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
@pytest.mark.usefixtures("mesh")
def test_ddp_that_looks_at_the_outputs(option, device):
    plain, patched = pair("gemma2", device)
    model = DistributedDataParallel(patched, **{option: True})
    inputs = batch(device) | {"use_cache": False, "attention_mask": None}
    expected = step(plain, inputs)
    for _ in range(2):
        model.zero_grad()
        output = model(**inputs)
        output.loss.backward()
        assert is_unread(output.logits)
        grads = {name: parameter.grad for name, parameter in patched.named_parameters()}
        assert_agree({"loss": output.loss} | grads, expected)
    torch.testing.assert_close(output.logits, plain(**inputs).logits)


@pytest.mark.parametrize("local", [False, True])
def test_tensor_parallel_layers(local, mesh, device):
    plain, patched = pair("llama", device)
    plan = {
        "model.layers.*.mlp.gate_proj": ColwiseParallel(use_local_output=local),
        "model.layers.*.mlp.up_proj": ColwiseParallel(use_local_output=local),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(patched, mesh, plan, src_data_rank=None)
    inputs = batch(device)
    assert_agree(_whole(step(patched, inputs)), step(plain, inputs))
