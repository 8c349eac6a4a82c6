"""Compares each causal model type of transformers, patched, with itself.

Run as a script, it rewrites the list in docs/patch.md.
"""

import copy
import re
import sys
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.append(str(Path(__file__).parents[1]))
from patch_models import ops_called
from tiny_models import VOCAB, tiny_model

import hotops

PAGE = Path(__file__).parents[3] / "docs/patch.md"
LIST = re.compile(r"(?<=<!-- model types -->\n).*?(?=<!-- end -->)", re.DOTALL)
TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_OPS = {
    "loss": {"linear_cross_entropy"},
    "residual adds": {"add_rms_norm", "add_layer_norm"},
    "rotary": {"_rotary", "_norm_rotary_forward"},
    "activations": {"_gated_forward", "_activation_forward"},
    "experts": {"moe"},
}


class Outcome(NamedTuple):
    errors: dict[str, float]
    parts: tuple[str, ...]  # Those that ran on hotops's ops.


def _step(model, inputs):
    torch.manual_seed(1)
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters()}


def _errors(actual, expected):
    # Some gradients are zero but for rounding, as that of a key's bias is.
    floor = 1e-4 * max(each.norm() for each in expected.values() if each is not None)
    return {
        name: (
            float(actual[name] is not value)
            if value is None or actual[name] is None
            else ((actual[name] - value).norm() / (value.norm() + floor)).item()
        )
        for name, value in expected.items()
    }


def compare(model_type, device="cpu", **options):
    """None if the plain model can't be built tiny, or can't train."""
    torch.manual_seed(0)
    ids = torch.randint(3, VOCAB - 1, (2, 12)).to(device)
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            plain = tiny_model(model_type, **options).to(device)
            patched = copy.deepcopy(plain)
            expected = _step(plain, inputs)
    except Exception:
        return None
    report = hotops.patch(patched)
    actual = {}
    called = ops_called(lambda: actual.update(_step(patched, inputs)))
    # Names have no part in recognition, which makes them an independent check of it.
    missed = [
        name
        for name, module in patched.named_modules()
        if "Norm" in type(module).__name__
        and not any(module.children())
        and all(each.grad is not None for each in module.parameters())
        and name not in report.swapped
    ]
    norms = ["norms"] if "_norm_forward" in called and not missed else []
    if "sublayer" in called and any("each half" in remark for remark in report.swapped.values()):
        called.add("add_rms_norm")  # It is a part of that op.
    others = [part for part, ops in _OPS.items() if ops & called]
    return Outcome(_errors(actual, expected), (*norms, *others))


def as_markdown(outcomes):
    groups = defaultdict(list)
    for model_type, outcome in outcomes.items():
        groups[outcome.parts if outcome else None].append(model_type)
    unbuilt = groups.pop(None, [])
    covered = sum(len(types) for parts, types in groups.items() if {"norms", "loss"} <= set(parts))
    summary = (
        f"With transformers {transformers.__version__}, {len(outcomes) - len(unbuilt)} of the "
        f"{len(outcomes)} causal model types can be built tiny. All of those give the plain "
        f"model's loss and gradients, and in {covered} both the norms and the loss run on hotops."
    )
    rows = [
        f"| {', '.join(parts) or 'nothing'} | {', '.join(types)} |"
        for parts, types in sorted(groups.items(), key=lambda each: (-len(each[0]), each[0]))
    ]
    table = ["| runs on hotops | model types |", "|---|---|", *rows]
    table.append(f"| not tested | {', '.join(unbuilt)} |")
    return "\n".join(["", textwrap.fill(summary, 120), "", *table, "", ""])


if __name__ == "__main__":
    results = {model_type: compare(model_type) for model_type in TYPES}
    wrong = [name for name, each in results.items() if each and max(each.errors.values()) > 2e-4]
    if wrong:
        sys.exit(f"These differ from the plain model: {', '.join(wrong)}")
    PAGE.write_text(LIST.sub(lambda _: as_markdown(results), PAGE.read_text()))
