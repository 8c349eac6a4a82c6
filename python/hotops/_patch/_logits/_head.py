"""The output layer, which returns lazy logits while its owner's call allows that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from hotops._patch._classes import original_class
from hotops._patch._logits._call import Call, running
from hotops._patch._logits._form import Form
from hotops._patch._logits._lazy import is_fsdp_hook, lazy_linear
from hotops._patch._logits._traced import TracedLogits
from hotops._patch._rule import ModuleClass, Rule
from hotops._patch._stock import Function, torch_function
from hotops._private_api import is_fsdp_managed, is_in_func_transform, is_in_make_fx, output_hooks
from hotops.nn._fast_path import autocast_dtype, is_ordinary

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_unpack_dual: Callable[[Tensor], Any] = forward_ad.unpack_dual


@dataclass(frozen=True)
class Head(Rule):
    summary = "fused with the loss"

    def inlined(self, original: ModuleClass) -> list[Function]:
        return [Function(original.__module__, "Linear.forward"), torch_function("linear")]

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        def forward(head: Any, input: Tensor) -> Any:
            call = running.call
            if call is None or not _may_defer(head, call):
                return original.forward(head, input)
            weight, bias = head.weight, head.bias
            if not _are_plain_operands(input, weight, bias):
                return nn.functional.linear(input, weight, bias)
            # FSDP frees the gathered weight after the call. Getting it back takes a collective.
            weight = weight.clone() if is_fsdp_managed(head) else call.watch(weight)
            # The small operands are copied, so that the caller is free to change them.
            hidden = input.to(autocast_dtype(input) or input.dtype, copy=True)
            form = Form(((hidden, weight),), None if bias is None else bias.clone(), hidden.dtype)
            if not call.traced:
                return lazy_linear(form, call)
            logits = TracedLogits(form, call)
            # FSDP starts the backward pass from hooks on the tensors that it finds in the output.
            return [logits, hidden, weight] if output_hooks(head) else logits

        return forward

    def members(self, original: ModuleClass) -> dict[str, Any]:
        def call(head: nn.Module, *args: Any, **kwargs: Any) -> Any:
            output = original.__call__(head, *args, **kwargs)
            if isinstance(output, list) and output and isinstance(output[0], TracedLogits):
                return output[0].to(output[1].dtype)  # FSDP may have cast the output.
            return output

        return {"__call__": call}


def linear_layers(head: nn.Module) -> list[nn.Module]:
    """The head itself, or the layers inside an adapter that each give a term of the logits."""
    size = getattr(head, "out_features", None)
    return [
        layer
        for layer in head.modules()
        if original_class(layer) is nn.Linear and layer.out_features == size
    ]


def _may_defer(head: nn.Module, call: Call) -> bool:
    if not call.defers or torch.is_grad_enabled() != call.grad_enabled:
        return False
    if is_fsdp_managed(head) and not call.trains_with_labels:
        return False  # Logits that will probably be read are not worth a copy of the weight.
    if not all(map(is_fsdp_hook, output_hooks(head))):
        return False
    return call.traced or (
        not torch.compiler.is_compiling()
        and call.is_same_context()
        and not is_in_func_transform()
        and not is_in_make_fx()
    )


def _are_plain_operands(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """False also for operands that torch would refuse, so that it raises its own error."""
    operands = [input, weight] if bias is None else [input, weight, bias]
    if not all(is_ordinary(each) and each.layout == torch.strided for each in operands):
        return False
    dtype = autocast_dtype(input) or input.dtype
    for each in operands:
        if each.dtype not in _DTYPES:
            return False
        if each.device != input.device or (autocast_dtype(each) or each.dtype) != dtype:
            return False
        if not torch.compiler.is_compiling() and _unpack_dual(each).tangent is not None:
            return False
    return input.dim() > 0 and input.shape[-1] == weight.shape[-1]
