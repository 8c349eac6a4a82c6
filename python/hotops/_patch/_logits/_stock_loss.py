"""transformers' causal-LM loss, without its float32 copy of the logits.

Lazy logits would get through the stock function too. This takes less host time, and also serves
logits that already have values.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hotops._patch._logits._call import running
from hotops._patch._logits._lazy import LazyLogits, plain
from hotops._patch._logits._loss import can_fuse
from hotops._patch._logits._traced import TracedLogits
from hotops._patch._rule import ModuleClass
from hotops._patch._stock import Binding, Function, is_unchanged, snapshot
from hotops._patch._transfers import Array
from hotops._private_api import HF_LOSS_MODULE, loss_function_getter
from hotops.nn import functional
from hotops.nn._fast_path import is_ordinary

_INLINED = [
    Function(HF_LOSS_MODULE, "ForCausalLMLoss"),
    Function(HF_LOSS_MODULE, "fixed_cross_entropy"),
    Function(HF_LOSS_MODULE, "nn.functional.cross_entropy", "torch.nn.functional"),
]
# Those functions, from the first time that they were all found to be stock.
_bindings: list[Binding] = []


def members(original: ModuleClass) -> dict[str, Any]:
    """A `loss_function` property that gives our function in place of the stock one."""
    if not _has_loss_function(original):
        return {}
    if not _bindings and all(each.is_stock() for each in _INLINED):
        _bindings.extend(snapshot(_INLINED))
    loss_of = loss_function_getter(original)

    def get(model: nn.Module) -> Any:
        function = loss_of(model)
        return _causal_lm_loss if running.call is not None and _is_stock(function) else function

    def assign(model: nn.Module, function: Any) -> None:
        inspect.getattr_static(original, "loss_function").__set__(model, function)

    return {"loss_function": property(get, assign)}


def checker(original: ModuleClass) -> Callable[[nn.Module], bool] | None:
    """Makes a function that tells whether a model of this class has the stock loss."""
    if not _has_loss_function(original):
        return None
    loss_of = loss_function_getter(original)
    return lambda model: _is_stock(loss_of(model))


def _has_loss_function(original: ModuleClass) -> bool:
    member = inspect.getattr_static(original, "loss_function", None)
    return HF_LOSS_MODULE in sys.modules and isinstance(member, property)


def _is_stock(function: object) -> bool:
    return len(_bindings) > 0 and function is _bindings[0][2] and is_unchanged(_bindings)


def _causal_lm_loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **model_arguments: Any,
) -> Tensor:
    on_host = None
    if isinstance(logits, LazyLogits):
        on_host = logits.call.on_host(labels if shift_labels is None else shift_labels)
    if shift_labels is None:
        on_host = None if on_host is None else shifted(on_host, ignore_index)
        shift_labels = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    target = shift_labels.flatten().to(logits.device)
    reduction = "mean" if num_items_in_batch is None else "sum"
    options = {"ignore_index": ignore_index, "reduction": reduction}
    loss = _float32_loss(logits, vocab_size, target, options, on_host)
    if isinstance(num_items_in_batch, Tensor):
        return loss / num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def shifted(labels: Array, ignore_index: int) -> Array:
    """The label that scores each position."""
    target = np.full_like(labels, ignore_index)
    target[..., :-1] = labels[..., 1:]
    return target


def _float32_loss(
    logits: Any, classes: int, target: Tensor, options: dict[str, Any], on_host: Array | None
) -> Tensor:
    if isinstance(logits, (LazyLogits, TracedLogits)):
        form = logits.fusable_form()
        if form is not None and form.class_dim == -1 and form.shape[-1] == classes:
            form = form.with_rows(lambda hidden: hidden.reshape(-1, hidden.shape[-1]))
            if can_fuse(form, target, options):
                form = form.changed(dtype=torch.float32)
                return logits.fused_loss(form, target, options, on_host)
        logits = plain(logits) if isinstance(logits, LazyLogits) else logits.computed()
    if not is_ordinary(logits):
        return nn.functional.cross_entropy(logits.float().view(-1, classes), target, **options)
    logits = logits.reshape(-1, classes)
    if logits.dtype not in (torch.float16, torch.bfloat16):
        return functional.cross_entropy(logits, target, **options).float()
    # Under autocast the op returns float32 from 16-bit logits, which it reads as they are.
    with torch.autocast(logits.device.type, logits.dtype):
        return functional.cross_entropy(logits, target, **options)
