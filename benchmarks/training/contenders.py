"""The contenders of bench_step.py. Each turns a transformers model and a batch into a loss."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import hotops
from common.records import OURS
from training.batches import Batch
from training.optimizers import MakeOptimizer, hotops_adamw, torch_adamw
from training.summary import EAGER, LIGER, LIGER_VARLEN, OURS_WITH_ADAMW, OURS_WITH_FP8
from training.varlen import use_varlen_attention
from training.workloads import Workload

Loss = Callable[[], Tensor]

CHUNK_TOKENS = 4096


def _eager(model: nn.Module, batch: Batch, _workload: Workload) -> Loss:
    return lambda: model(**batch).loss


def _patched(model: nn.Module, batch: Batch, workload: Workload, **options: bool) -> Loss:
    hotops.patch(model, **options)
    return _eager(model, batch, workload)


def _compiled(model: nn.Module, batch: Batch, workload: Workload) -> Loss:
    # GPT-2 has no loss_type, and transformers' warning about that would cause a graph break.
    model.loss_type = "ForCausalLM"
    # Only the loss is returned, so the compiler needn't keep the logits.
    return torch.compile(_eager(model, batch, workload), dynamic=False)


def _compiled_without_mask(model: nn.Module, batch: Batch, workload: Workload) -> Loss:
    """Under torch.compile, transformers builds a slow causal mask, except for custom attention."""
    from transformers import AttentionInterface

    AttentionInterface.register("causal", AttentionInterface()["sdpa"])
    model.set_attn_implementation("causal")
    return _compiled(model, batch, workload)


def _torchao(model: nn.Module, batch: Batch, workload: Workload) -> Loss:
    """FP8 with one scale a tensor, which is torchao's default, in every layer but the head."""
    from torchao.float8 import convert_to_float8_training

    convert_to_float8_training(model.base_model)
    return _compiled_without_mask(model, batch, workload)


def _liger(model: nn.Module, batch: Batch, workload: Workload, **loss_options: int) -> Loss:
    family = workload.model.family
    if family == "gpt2":
        return _liger_gpt2(model, batch, **loss_options)
    import liger_kernel.transformers

    apply = getattr(liger_kernel.transformers, f"apply_liger_kernel_to_{family}")
    apply(model=model.get_base_model() if workload.model.lora else model)
    return lambda: model(**batch, **loss_options).loss


def _liger_in_large_chunks(model: nn.Module, batch: Batch, workload: Workload) -> Loss:
    # Liger's chunk of logits is about this many times the size of the hidden states.
    config, tokens = model.config, batch["input_ids"].numel()
    multiple = math.ceil(CHUNK_TOKENS * config.vocab_size / (tokens * config.hidden_size))
    return _liger(model, batch, workload, chunk_mem_const=multiple)


def _liger_with_varlen(model: nn.Module, batch: Batch, workload: Workload) -> Loss:
    use_varlen_attention(model, batch, workload.lengths)
    return _liger_in_large_chunks(model, batch, workload)


def _liger_gpt2(model: nn.Module, batch: Batch, **loss_options: int) -> Loss:
    """Liger has no patch for GPT-2, so this applies the two of its ops that fit."""
    from liger_kernel.ops import LigerLayerNormFunction
    from liger_kernel.transformers.model.loss_utils import LigerForCausalLMLoss

    def layer_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
        return LigerLayerNormFunction.apply(x, norm.weight, norm.bias, norm.eps)

    def loss() -> Tensor:
        hidden = model.transformer(batch["input_ids"]).last_hidden_state
        weight, labels = model.lm_head.weight, batch["labels"]
        return LigerForCausalLMLoss(hidden, weight, labels, hidden.shape[-1], **loss_options)

    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.forward = functools.partial(layer_norm, module)
    return loss


class Contender(NamedTuple):
    prepare: Callable[[nn.Module, Batch, Workload], Loss]
    optimizer: MakeOptimizer = torch_adamw
    # The workloads that it takes part in, if not in all.
    only: tuple[str, ...] = ()
    fp8: bool = False

    def runs(self, workload: str) -> bool:
        return not self.only or workload in self.only


CONTENDERS = {
    OURS: Contender(_patched),
    OURS_WITH_ADAMW: Contender(_patched, hotops_adamw),
    LIGER: Contender(_liger_in_large_chunks),
    LIGER_VARLEN: Contender(_liger_with_varlen, only=("padded", "packed", "sliding")),
    OURS_WITH_FP8: Contender(
        functools.partial(_patched, fp8=True),
        hotops_adamw,
        only=("dense", "dense-8b", "lora-8b"),
        fp8=True,
    ),
    EAGER: Contender(_eager),
    "compile": Contender(_compiled, only=("dense", "gpt2")),
    "compile-tuned": Contender(_compiled_without_mask, only=("dense", "gpt2")),
    "torchao": Contender(_torchao, only=("dense",), fp8=True),
}
