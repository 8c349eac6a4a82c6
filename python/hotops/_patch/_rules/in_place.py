"""What a block's outline changes in place, which rules out some fusions."""

from torch import nn

from hotops._patch._classes import rule_of
from hotops._patch._rules.norm import Norm
from hotops._patch._tracing.sandbox import CHILD_ASSIGNMENT, CHILD_TENSOR
from hotops._patch._tracing.symbol import Node
from hotops._patch._tracing.trace import Trace
from hotops._private_api import submodules


def is_changed_in_place(block: nn.Module, trace: Trace, x: Node, after: Node | None = None) -> bool:
    later = trace.nodes[trace.nodes.index(after or x) :]
    users = [node for node in later if x in node.operands]
    children = [submodules(block)[node.args[0]] for node in users if node.op == "child"]
    return (
        x.is_overwritten
        or any(_writes_to(node, x) for node in users)
        or any(getattr(child, "inplace", None) is True for child in children)
    )


def unsafe_norms(block: nn.Module, trace: Trace) -> tuple[str, ...]:
    """The children that are norms, and whose input the block goes on to change in place.

    Our kernel saves that input for the backward pass, where their code may save a float32 copy.
    """
    return tuple(
        call.args[0]
        for call in trace.nodes
        if call.op == "child"
        and isinstance(rule_of(submodules(block)[call.args[0]]), Norm)
        and any(is_changed_in_place(block, trace, each, after=call) for each in call.operands)
    )


def may_change_a_child(trace: Trace) -> bool:
    """Whether the code assigns a child's weight, changes it in place or takes its `data`."""
    for node in trace.nodes:
        if node.op == CHILD_ASSIGNMENT:
            return True
        if node.op == "opaque" and node.args[0] == CHILD_TENSOR:
            writes = (each.op == "data" or _writes_to(each, node) for each in trace.users(node))
            if node.is_overwritten or any(writes):
                return True
    return False


def _writes_to(step: Node, x: Node) -> bool:
    """In-place arithmetic is recorded as `is_overwritten` instead."""
    is_write = step.op in ("setitem", "setattr") or step.op.endswith("_")
    return (is_write or step.kwargs.get("inplace") is True) and step.operands[0] is x
