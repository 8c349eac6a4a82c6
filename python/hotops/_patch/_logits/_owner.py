"""The module that calls the head. Logits are lazy only if the head runs during its call."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from hotops._patch._classes import rule_of, swap
from hotops._patch._logits import _stock_loss
from hotops._patch._logits._call import Call, running
from hotops._patch._logits._head import Head, linear_layers
from hotops._patch._rule import ModuleClass, Rule, bare_forward
from hotops._patch._stock import home_of
from hotops._patch._transfers import Array, HostCopy, may_read
from hotops._patch._varlen._request import LabelledCall, Request
from hotops._private_api import is_exporting, is_under_compile
from hotops.nn._fast_path import is_tracing

_LABELS = ("labels", "targets", "target")


@dataclass(frozen=True)
class Owner(Rule):
    """`head` is the head's name within this module."""

    head: str
    keep_logits: bool = False
    summary = "hotops's loss"
    calls_original = True

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        labels = label_arguments(original)
        # Traced logits are not a tensor, so only transformers' own code is trusted with them.
        is_theirs = home_of(bare_forward(original)).startswith("transformers.")
        has_stock_loss = _stock_loss.checker(original) if is_theirs else None

        def make_call(model: Any, has_labels: bool) -> Call:
            # Not `self`: accelerate holds on to `forward`, through later patches and unpatches.
            rule = rule_of(model)
            trains = model.training and torch.is_grad_enabled()
            if not isinstance(rule, Owner) or rule.keep_logits or not (trains or has_labels):
                return Call(defers=False)
            if is_under_compile():
                defers = trains and has_labels and has_stock_loss and has_stock_loss(model)
                return Call(defers=bool(defers), traced=True, trains_with_labels=True)
            return Call(defers=True, trains_with_labels=trains and has_labels)

        def run_with_labels(model: Any, call: Call, labels: Any, args: Any, kwargs: Any) -> Any:
            """The labels set out for the host now, so that the head need not wait for them."""
            is_shifted = kwargs.get("shift_labels") is not None
            target = kwargs["shift_labels"] if is_shifted else labels
            if labels is None or not may_read(target) or target.dtype != torch.int64:
                return original.forward(model, *args, **kwargs)
            copy = call.labels = HostCopy(target)
            if not (call.trains_with_labels and has_stock_loss and has_stock_loss(model)):
                return original.forward(model, *args, **kwargs)
            ignored = kwargs.get("ignore_index", -100)

            def scored() -> Array:
                values = copy.read() if is_shifted else _stock_loss.shifted(copy.read(), ignored)
                return np.asarray(values != ignored)

            with Request(scored, LabelledCall(model, args, kwargs)):
                return original.forward(model, *args, **kwargs)

        def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_exporting() or is_tracing():  # Such a program can return only plain tensors.
                return original.forward(model, *args, **kwargs)
            given = [args[at] if at < len(args) else kwargs.get(name) for at, name in labels]
            call = make_call(model, any(each is not None for each in given))
            outer, running.call = running.call, call
            try:
                if call.defers and not call.traced and given:
                    output = run_with_labels(model, call, given[0], args, kwargs)
                else:
                    output = original.forward(model, *args, **kwargs)
            finally:
                running.call = outer
            call.finish()
            return output

        return forward

    def members(self, original: ModuleClass) -> dict[str, Any]:
        def set_attribute(model: nn.Module, name: str, value: Any) -> None:
            """Resizing the vocabulary and adding an adapter both assign a new head."""
            original.__setattr__(model, name, value)
            if name == self.head.partition(".")[0] and not self.keep_logits:
                with suppress(AttributeError):  # The new module may have no such part.
                    for layer in linear_layers(model.get_submodule(self.head)):
                        swap(layer, Head())

        return {"__setattr__": set_attribute, **_stock_loss.members(original)}


def label_arguments(cls: ModuleClass) -> list[tuple[int, str]]:
    """The position and name of each argument of forward that holds labels."""
    _, *parameters = inspect.signature(cls.forward).parameters.values()
    return [
        # No call has so many arguments that it would reach a keyword-only one.
        (2**31 if each.kind is each.KEYWORD_ONLY else at, each.name)
        for at, each in enumerate(parameters)
        if each.name in _LABELS
    ]
