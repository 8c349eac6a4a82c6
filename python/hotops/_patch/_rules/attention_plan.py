"""Reads the trace of a self-attention module that is written as transformers' Llama's is."""

from typing import Any, NamedTuple

from hotops._patch._tracing.plans import Given, child_call, item_of, template_of
from hotops._patch._tracing.sandbox import Proxy, is_constant
from hotops._patch._tracing.symbol import Node, Unrecognised
from hotops._patch._tracing.trace import Trace


class Rotation(NamedTuple):
    """`function(q, k, cos, sin, **options)`."""

    function: Any
    tables: tuple[Given, Given]
    options: tuple[tuple[str, Any], ...]


class AttentionPlan(NamedTuple):
    """Children by name. Arguments are templates, which the call's own fill in."""

    input: str
    projections: tuple[str, str, str]  # Of q, k and v.
    head_dim: int
    norms: tuple[str, str] | None  # Of each head of q and of k.
    rotation: Rotation | None
    cache: tuple[Given, Any, Any] | None  # And the other arguments of its `update`.
    table: Any  # Of attention functions.
    choice: tuple[Any, ...]  # The arguments of the table's `get_interface`.
    arguments: tuple[Any, Any]  # Those of the attention function after the module, q, k and v.
    output: str


class _Head(NamedTuple):
    input: Node
    projection: str
    dim: int
    norm: str | None


def match_attention(trace: Trace) -> AttentionPlan:
    match trace.result:
        case (result, weights) if last := child_call(result):
            output, joined = last
        case _:
            raise Unrecognised("it doesn't end with a projection")
    joined = joined.args[0] if joined.op == "contiguous" and len(joined.args) == 1 else joined
    call = item_of(joined.args[0], 0, "call") if joined.op == "reshape" else None
    if call is None or item_of(weights, 1, "call") is not call or len(call.args) < 5:
        raise Unrecognised("it calls no attention function")
    lookup, module, q, k, v, *others = call.args
    method = _callee(lookup)
    is_self = isinstance(module, Proxy) and module.traced_root is None and not module.traced_path
    if not is_self or getattr(method, "__name__", "") != "get_interface" or lookup.kwargs:
        raise Unrecognised("it calls no attention function")

    cache = None
    update = item_of(k, 0, "call")
    if update and update.args[0].op == "update" and item_of(v, 1, "call") is update:
        member, k, v, *rest = update.args
        cache = template_of((*member.args, tuple(rest), update.kwargs))
    rotation = None
    if (turn := item_of(q, 0, "call")) and item_of(k, 1, "call") is turn and len(turn.args) == 5:
        _, q, k, cos, sin = turn.args
        if not is_constant(turn.kwargs):
            raise Unrecognised("its rotary embedding takes more tensors")
        rotation = Rotation(_callee(turn), template_of((cos, sin)), tuple(turn.kwargs.items()))

    query, key, value = heads = [_head(each) for each in (q, k, v)]
    if len({(each.input, each.dim) for each in heads}) != 1:
        raise Unrecognised("its heads differ")
    if value.norm is not None or (query.norm is None) != (key.norm is None):
        raise Unrecognised("it normalises other heads than q's and k's")
    if len(_sizes_after_tokens(joined, query.input)) != 1:
        raise Unrecognised("it doesn't join its heads")
    return AttentionPlan(
        query.input.args[0],
        (query.projection, key.projection, value.projection),
        query.dim,
        None if query.norm is None or key.norm is None else (query.norm, key.norm),
        rotation,
        cache,
        method.__self__,
        tuple(x.traced_value if isinstance(x, Proxy) else _constant(x) for x in lookup.args[1:]),
        template_of((tuple(others), call.kwargs)),
        output,
    )


def _callee(call: Any) -> Any:
    is_known = isinstance(call, Node) and call.op == "call" and call.args[0].op == "opaque"
    return call.args[0].args[0] if is_known else None


def _constant(value: Any) -> Any:
    if not is_constant(value):
        raise Unrecognised("it computes an argument")
    return value


def _head(node: Any) -> _Head:
    """A projection, cut into heads that go first. A norm may stand on either side of that."""
    norm = None
    if call := child_call(node):
        norm, node = call
    if (
        not isinstance(node, Node)
        or node.op != "transpose"
        or node.args[1:] not in ((1, 2), (2, 1))
    ):
        raise Unrecognised("it lays its heads out in another way")
    node = node.args[0]
    if norm is None and (call := child_call(node)):
        norm, node = call
    call = child_call(node.args[0]) if node.op == "reshape" else None
    if call is None or call[1].op != "input":
        raise Unrecognised("its heads are not projections of its input")
    match _sizes_after_tokens(node, call[1]):
        case [int(), int(dim)] if dim > 0:
            return _Head(call[1], call[0], dim, norm)
    raise Unrecognised("it lays its heads out in another way")


def _sizes_after_tokens(reshape: Node, x: Node) -> list[Any]:
    """Raises unless the new shape starts with the batch size and the length of `x`."""
    sizes = reshape.args[1] if isinstance(reshape.args[1], tuple) else reshape.args[1:]

    def is_part_of_shape(size: Any, index: Any) -> bool:
        shape = item_of(size, index, "shape")
        return shape is not None and shape.args == (x,)

    match sizes:
        case (Node(op="rest", args=(leading, 0, 0)), *rest) if is_part_of_shape(leading, slice(-1)):
            return list(rest)
        case (batch, length, *rest) if is_part_of_shape(batch, 0) and is_part_of_shape(length, 1):
            return list(rest)
    raise Unrecognised("it reshapes its tokens")
