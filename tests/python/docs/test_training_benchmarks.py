import importlib
import json
import sys
from concurrent.futures import Executor, Future
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("peft")

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"

pytestmark = pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable:FutureWarning")


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


class InThisProcess(Executor):
    """Stands in for the scripts' worker processes, which take seconds to start."""

    def submit(self, function, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


@pytest.fixture
def run(load, monkeypatch, tmp_path):
    monkeypatch.setattr(load("training.workers"), "_start_up", lambda _device: None)
    for module in "training.workers", "loss_curves":
        monkeypatch.setattr(load(module), "process_pool", lambda _processes: InThisProcess())

    def run_script(script, *options):
        argv = [script, *map(str, options), "--tiny", f"--out={tmp_path}"]
        monkeypatch.setattr(sys, "argv", argv)
        return load(script).main()

    return run_script


@pytest.fixture
def run_steps(run, load, tmp_path):
    def run_and_read(*options):
        status = run("bench_step", "--rounds", 1, *options)
        return status, load("common.records").Record.read(tmp_path / "step.json")

    return run_and_read


@pytest.mark.parametrize(
    ("name", "shape", "labels"),
    [
        ("dense", (4, 2048), 8192),
        ("padded", (8, 2048), 7368),
        ("packed", (1, 8192), 8192 - 9),
        ("completions", (4, 2048), 2048),
        ("small", (2, 512), 1024),
    ],
)
def test_a_workload_has_the_documented_batch(load, name, shape, labels):
    batch = load("training.workloads").WORKLOADS[name].batch("cpu")
    assert {tensor.shape for tensor in batch.values()} == {shape}
    assert (batch["labels"] >= 0).sum() == labels


def test_packing_keeps_the_real_tokens_and_restarts_the_positions(load):
    batch = load("training.batches").packed(torch.tensor([[5, 6, 7], [8, 9, 4]]), [2, 3])
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "input_ids": [[5, 6, 8, 9, 4]],
        "position_ids": [[0, 1, 0, 1, 2]],
        "labels": [[-100, 6, -100, 9, 4]],
    }


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "matmuls"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("void pytorch_flash::flash_fwd_kernel<cutlass::bfloat16_t>", "attention"),
        ("void hotops::nn::(anonymous namespace)::elementwise_kernel<Gelu>", "fused kernels"),
        ("liger_cross_entropy_kernel", "fused kernels"),
        ("triton_poi_fused__scaled_dot_product_cudnn_attention_add_3", "fused kernels"),
        ("void at::native::vectorized_elementwise_kernel<4, Add>", "casts, adds, copies"),
        ("Memcpy DtoD (Device -> Device)", "casts, adds, copies"),
        ("void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor>", "optimizer"),
        ("void hotops::optim::(anonymous namespace)::update_kernel<float>", "optimizer"),
    ],
)
def test_a_kernel_counts_for_its_kind_and_the_rest_of_the_step_is_idle(load, kernel, kind):
    cost = load("common.kernel_profile").Cost(3000.0, 2, kernel)
    split = load("training.kernel_kinds").split_ms([cost], step_ms=10.0)
    assert {name: ms for name, ms in split.items() if ms} == {kind: 3.0, "idle": 7.0}


def test_a_tiny_step_run_has_the_tables_of_the_record(load, run_steps):
    workloads, contenders = ["padded", "packed", "lora"], ["hotops-adamw", "eager"]
    status, record = run_steps("--workloads", *workloads, "--contenders", *contenders)
    assert status == 0
    times = record["step time", "ms"]
    assert [(row.case["workload"], list(row.numbers)) for row in times.rows] == [
        (workload, contenders) for workload in workloads
    ]
    recorded = load("publish").read_records()["step"]
    assert [(x.title, x.columns) for x in record.tables] == [
        (x.title, x.columns) for x in recorded.tables
    ]


def test_a_wrong_or_failing_contender_gets_no_time_and_the_others_do(load, run_steps, monkeypatch):
    contenders = load("training.contenders")

    def wrong(model, batch, _workload):
        return lambda: model(**batch).loss + 0.01

    def failing(*_):
        raise ValueError("no")

    monkeypatch.setitem(contenders.CONTENDERS, "hotops", contenders.Contender(wrong))
    monkeypatch.setitem(contenders.CONTENDERS, "compile", contenders.Contender(failing))
    status, record = run_steps("--workloads", "dense", "--contenders", "hotops", "eager", "compile")
    (row,) = record["step time", "ms"].rows
    assert status == 1
    assert list(row.numbers) == ["eager"]
    assert (row.results["hotops"].kind, row.results["compile"].kind) == ("wrong", "fails")


def test_fine_tuning_continues_the_pretrained_model(load, run, data_dir, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("one two three " * 600)
    run("loss_curves", text, data_dir / "tokenizers/gpt2.json.xz", "--only", "optimizer")
    losses = json.loads((tmp_path / "loss_curves.json").read_bytes())["losses"]
    pretrained = losses["pretraining"]["float32"][-1]
    assert pretrained < losses["pretraining"]["float32"][0] - 0.05
    assert all(curve[0] < pretrained + 0.02 for curve in losses["fine-tuning"].values())
    record = load("common.records").Record.read(tmp_path / "loss_gaps.json")
    (table,) = load("training.summary").loss_summary(record)
    assert "fine-tuning" in table
    assert "hotops's AdamW" in table
