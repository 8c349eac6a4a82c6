"""What loss_curves.py compares. In each case, the first run is the baseline of the others."""

import torch

from training import batches
from training.models import QWEN3_MOE, gpt2, llama
from training.optimizers import hotops_adamw
from training.runs import Run

# The runs by name, for each case.
Experiment = dict[str, dict[str, Run]]

_GPT2 = gpt2(layers=4, width=768).configured(
    embd_pdrop=0.0, attn_pdrop=0.0, resid_pdrop=0.0, bos_token_id=None, eos_token_id=None
)
_LLAMA = llama(layers=4, width=512).but(dtype=torch.float32)


_MOE = QWEN3_MOE.but(dtype=torch.float32).configured(
    hidden_size=512, num_attention_heads=4, num_experts=32, moe_intermediate_size=256
)


def _beside_plain(run: Run) -> dict[str, Run]:
    # Checkpointing doesn't change the plain model's losses, so its runs are shared.
    plain = run.but(model=run.model.but(checkpointing=False))
    return {
        "plain": plain,
        "patched": run.but(patched=True),
        "plain in float32": plain.but(autocast=False),
    }


def _patch() -> Experiment:
    cases = {"GPT-2, full rows": Run(_GPT2, 200)}
    for collate in batches.padded, batches.packed:
        name = f"Llama, {collate.__name__}"
        cases[name] = Run(_LLAMA, 200, collate=collate)
        cases[f"{name}, checkpointing"] = cases[name].but(model=_LLAMA.but(checkpointing=True))
    cases["Qwen3 MoE, full rows"] = Run(_MOE, 200)
    return {name: _beside_plain(run) for name, run in cases.items()}


def _optimizer() -> Experiment:
    pretraining = Run(_LLAMA, 500, span=(0.0, 0.9), autocast=False)
    # The betas are Trainer's defaults.
    fine_tuning = pretraining.but(
        span=(0.9, 1.0), start=pretraining, peak_learning_rate=2e-5, betas=(0.9, 0.999)
    )
    experiment = {}
    for name, run in ("pretraining", pretraining), ("fine-tuning", fine_tuning):
        bfloat16 = run.but(model=_LLAMA.but(dtype=torch.bfloat16), autocast=True)
        experiment[name] = {
            "float32": run,
            "hotops's AdamW": bfloat16.but(optimizer=hotops_adamw),
            "torch's AdamW": bfloat16,
        }
    return experiment


def _fp8() -> Experiment:
    run = Run(llama(layers=4, width=1536), 1000, (8, 512), patched=True, optimizer=hotops_adamw)
    runs = {"bfloat16": run, "FP8": run.but(fp8=True), "another seed": run.but(seed=1)}
    return {"Llama, 4 layers of width 1536": runs}


EXPERIMENTS = {"patch": _patch(), "optimizer": _optimizer(), "fp8": _fp8()}
