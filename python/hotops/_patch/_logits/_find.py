"""Finds a model's heads, and the owner of each: the module that calls it and computes the loss."""

from collections.abc import Iterator
from contextlib import suppress

from torch import nn

from hotops._patch._classes import rule_of
from hotops._patch._logits._head import Head, linear_layers
from hotops._patch._logits._owner import Owner, label_arguments
from hotops._patch._rule import Rule, has_python_forward

_MULTIPLES = (1, 8, 16, 32, 64, 128, 256, 512, 1024)  # What vocabularies are rounded up to.


def logits_rules(model: nn.Module, keep_logits: bool) -> dict[nn.Module, Rule | str]:
    """The rule for each head and owner, or the reason why it is left alone."""
    modules = dict(model.named_modules())
    names = {module: name for name, module in modules.items()}
    heads = [names[head] for head in _declared_heads(model) if head in names]
    rules: dict[nn.Module, Rule | str] = {}
    for name in dict.fromkeys(heads or _head_by_size(modules)):
        owner_name = _owner_name(name, modules)
        if owner_name is None:
            continue
        owner, head = modules[owner_name], modules[name]
        if "forward" in vars(owner) and rule_of(owner) is None:
            rules[owner] = "the instance has a forward of its own"
            continue
        rules[owner] = Owner(name.removeprefix(owner_name).lstrip("."), keep_logits)
        if not keep_logits:
            layers = linear_layers(head)
            rules |= dict.fromkeys(layers, Head()) if layers else {head: "not a plain linear head"}
    return rules


def _declared_heads(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        if getter := getattr(type(module), "get_output_embeddings", None):
            # Composite models pass the question on to a part, which may have no answer.
            with suppress(AttributeError, NotImplementedError):
                if isinstance(head := getter(module), nn.Module):
                    yield head


def _head_by_size(modules: dict[str, nn.Module]) -> list[str]:
    """The last linear layer with an output for each row of the largest embedding."""
    tables = [each.num_embeddings for each in modules.values() if isinstance(each, nn.Embedding)]
    sizes: dict[str, int] = {}
    for name, module in modules.items():
        size = getattr(module, "out_features", None)
        # An adapter counts as one layer, with all that is inside it.
        if isinstance(size, int) and not any(parent in sizes for parent in _parents(name)):
            sizes[name] = size
    if not (tables and sizes):
        return []
    vocabulary = max(tables)
    last, size = sizes.popitem()
    if size < 2 * vocabulary and any(size == vocabulary + -vocabulary % m for m in _MULTIPLES):
        return [last]
    return [name for name, size in sizes.items() if size == vocabulary][-1:]


def _owner_name(head: str, modules: dict[str, nn.Module]) -> str | None:
    """The nearest parent that takes labels, or else the nearest that also holds an embedding."""
    parents = [name for name in _parents(head) if has_python_forward(type(modules[name]))]
    for name in parents:
        if label_arguments(type(modules[name])):
            return name
    for name in parents:
        if any(isinstance(each, nn.Embedding) for each in modules[name].modules()):
            return name
    return None


def _parents(name: str) -> Iterator[str]:
    """The nearest comes first."""
    while name:
        name = name.rpartition(".")[0]
        yield name
