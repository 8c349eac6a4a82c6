"""A symbol stands for a value that traced code would compute, and records what is done to it."""

import dis
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch


class Unrecognised(BaseException):
    """Says why code matches no rule. It is no Exception, which the traced code might catch."""


@dataclass(frozen=True)
class Case:
    """What a trace takes as given. Code may test these with `is`, which a symbol can't notice."""

    input_dtype: torch.dtype = torch.bfloat16
    weight_dtype: torch.dtype = torch.bfloat16
    cuda_autocast: bool = False
    training: bool = True


@dataclass(eq=False)
class Node:
    """One step of a trace. Arguments are constants, nodes and containers of them.

    `op` is the name of a torch function, tensor method or operator, or one of:

    - "input", "weight" or "opaque", with a name: an argument, a module's tensor, anything else;
    - "child", with a submodule's name and the arguments of its call;
    - "call", with the node that is called and the arguments;
    - "cast", with a node and a dtype.
    """

    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: torch.dtype | None = None
    is_metadata: bool = False  # It depends on shapes, devices or modes, but on no tensor's values.
    is_overwritten: bool = False
    operands: list["Node"] = field(default_factory=list)

    def ancestors(self) -> set["Node"]:
        """This node and all that it is computed from."""
        found, pending = {self}, [self]
        while pending:
            new = set(pending.pop().operands) - found
            found |= new
            pending += new
        return found


def nodes_in(value: Any) -> list[Node]:
    if isinstance(value, Node):
        return [value]
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    elif isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return [node for each in value for node in nodes_in(each)]
    return []


def to_nodes(value: Any) -> Any:
    """`value`, with its symbols replaced by their nodes."""
    if isinstance(value, Symbol):
        return value.traced_node()
    if isinstance(value, slice):
        return slice(*to_nodes((value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: to_nodes(each) for key, each in value.items()}
    return tuple(map(to_nodes, value)) if isinstance(value, (tuple, list)) else value


_SYNONYMS = {
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "multiply": "mul",
    "negative": "neg",
    "subtract": "sub",
    "true_divide": "div",
    "view": "reshape",
}
_CASTS = {
    "bfloat16": torch.bfloat16,
    "double": torch.float64,
    "float": torch.float32,
    "half": torch.float16,
}
_METADATA = {
    *("shape", "size", "dim", "ndim", "numel", "len", "device", "is_cuda", "isinstance"),
    *("autocast", "is_autocast_enabled", "get_autocast_dtype", "is_tensor", "is_compiling"),
}
# The ops of a norm that CUDA's autocast runs in float32.
_WIDENED = {"pow", "square", "rsqrt", "reciprocal", "sum", "norm", "layer_norm"}
_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "pow",
    "floordiv",
    "mod",
    "matmul",
    "and",
    "or",
    "xor",
)


class Recorder:
    """The nodes of one run. `choices` answers each test of a symbol in turn; False once used up."""

    def __init__(self, case: Case, choices: tuple[bool, ...] = ()) -> None:
        self.case = case
        self.choices = choices
        self.nodes: list[Node] = []
        self.conditions: list[tuple[Node, bool]] = []

    def leaf(self, op: str, name: Any, dtype: torch.dtype | None = None) -> "Symbol":
        self.nodes.append(Node(op, (name,), {}, dtype))
        return Symbol(self, self.nodes[-1])

    def record(self, op: str, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = to_nodes(args), to_nodes(kwargs)
        op = _SYNONYMS.get(op, op)
        if op in ("add_", "sub_", "mul_", "div_", "pow_", "rsqrt_", "sqrt_"):
            result = self.record(op[:-1], *args, **kwargs)
            result.traced_node().dtype = args[0].dtype
            args[0].is_overwritten = True
            return result
        if op == "size" and len(args) + len(kwargs) == 2:
            return self.record("shape", args[0])[(*args[1:], *kwargs.values())[0]]
        op = "shape" if op == "size" else op
        if (dtype := _cast_dtype(op, args, kwargs)) is not None:
            op, args, kwargs = "cast", (args[0], dtype), {}
        node = Node(op, args, kwargs, operands=nodes_in((args, kwargs)))
        # Python's own arithmetic on metadata gives metadata. A torch function makes a tensor.
        node.is_metadata = op in _METADATA or (
            bool(node.operands) and all(each.is_metadata for each in node.operands) and op in _PURE
        )
        node.dtype = dtype or self._result_dtype(node)
        self.nodes.append(node)
        symbol = Symbol(self, node)
        count = _number_of_parts(node)
        return symbol if count is None else tuple(symbol[i] for i in range(count))

    def choose(self, condition: Node) -> bool:
        index = len(self.conditions)
        answer = index < len(self.choices) and self.choices[index]
        self.conditions.append((condition, answer))
        if len(self.conditions) > 64:
            raise Unrecognised("it loops on a value that is known only when it runs")
        return answer

    def _result_dtype(self, node: Node) -> torch.dtype | None:
        if node.is_metadata:
            return None
        if node.op == "child":
            return self.case.input_dtype
        operands = node.operands[:1] if node.op in ("layer_norm", "rms_norm") else node.operands
        dtypes = [each.dtype for each in operands if each.dtype is not None]
        if self.case.cuda_autocast and node.op in _WIDENED:
            dtypes.append(torch.float32)
        result = dtypes[0] if dtypes else None
        for dtype in dtypes:
            result = dtype if dtype is result else torch.promote_types(result, dtype)  # type: ignore[arg-type]
        return result


_PURE = {
    *_OPERATORS,
    *("div", "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge"),
    *("getitem", "rest", "type", "enter", "contains"),
}


def _cast_dtype(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype | None:
    """The dtype that the op converts to, if that is all it does."""
    others = (*args[1:], *kwargs.values())
    if op in _CASTS and not others:
        return _CASTS[op]
    if op in ("to", "type", "type_as") and len(others) == 1:
        dtype = others[0].dtype if isinstance(others[0], Node) else others[0]
        return dtype if isinstance(dtype, torch.dtype) else None
    return None


def _number_of_parts(node: Node) -> int | None:
    """The length of the tuple that a splitting op returns, where its arguments tell."""
    if node.op not in ("chunk", "split"):
        return None
    parts = node.args[1] if len(node.args) > 1 else node.kwargs.get("chunks")
    if node.op == "split":
        return len(parts) if isinstance(parts, tuple) else None
    return parts if isinstance(parts, int) else None


class Symbol:
    __slots__ = ("_node", "_recorder")
    _node: Node
    _recorder: Recorder

    def __init__(self, recorder: Recorder, node: Node) -> None:
        object.__setattr__(self, "_recorder", recorder)
        object.__setattr__(self, "_node", node)

    def traced_node(self) -> Node:
        if self._node.is_overwritten:  # Its value is no longer that of its node.
            return self._recorder.record("a tensor that it has changed in place")._node  # type: ignore[no-any-return]
        return self._node

    def __getattr__(self, name: str) -> Any:
        if name == "dtype" and self._node.dtype is not None:
            return self._node.dtype
        if name.startswith("__"):
            raise AttributeError(name)
        return (
            self._recorder.record(name, self) if _is_property(self, name) else _Member(self, name)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        self._recorder.record("setattr", self, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._recorder.record("call", self, *args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        return self._recorder.record("getitem", self, index)

    def __bool__(self) -> bool:
        return self._recorder.choose(self.traced_node())

    def __iter__(self) -> Iterator[Any]:
        """As many items as the caller's assignment has targets.

        `rest` stands for any number of them, and says how many come before and after it.
        """
        frame = calling_frame()
        name, count = _instruction(frame.f_code, frame.f_lasti)
        if name == "UNPACK_SEQUENCE":
            return iter([self[i] for i in range(count)])
        after, before = divmod(count, 256) if name == "UNPACK_EX" else (0, 0)
        first, last = ([self[i] for i in part] for part in (range(before), range(-after, 0)))
        return iter([*first, self._recorder.record("rest", self, before, after), *last])

    def __index__(self) -> NoReturn:
        raise Unrecognised("it needs a number that is known only when it runs")

    def __enter__(self) -> Any:
        return self._recorder.record("enter", self)

    def __exit__(self, *error: object) -> None:
        pass

    __hash__ = object.__hash__


class _Member(Symbol):
    """An attribute. It is recorded as a method if it is called, and otherwise when it is used."""

    __slots__ = ("_attribute", "_owner")
    _attribute: str
    _owner: Symbol

    def __init__(self, owner: Symbol, name: str) -> None:
        object.__setattr__(self, "_recorder", owner._recorder)
        object.__setattr__(self, "_owner", owner)
        object.__setattr__(self, "_attribute", name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._recorder.record(self._attribute, self._owner, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name != "_node":
            return super().__getattr__(name)
        object.__setattr__(self, "_node", self()._node)
        return self._node


def _is_property(symbol: Symbol, name: str) -> bool:
    """Whether it is anything but a method of tensors. Code may test its value with `is`."""
    if symbol._node.dtype is None:
        return symbol._node.op == "device"
    return not callable(getattr(torch.Tensor, name, None))


def calling_frame() -> Any:
    """The frame of the traced code, for a method that it has called."""
    frame: Any = inspect.currentframe()
    return frame.f_back.f_back


_instructions: dict[Any, dict[int, tuple[str, int]]] = {}


def _instruction(code: Any, offset: int) -> tuple[str, int]:
    if code not in _instructions:
        _instructions[code] = {i.offset: (i.opname, i.arg or 0) for i in dis.get_instructions(code)}
    return _instructions[code].get(offset, ("", 0))


def was_raised_on_purpose(error: BaseException) -> bool:
    """Whether it comes from a `raise` or `assert` in the code, and not from using a symbol."""
    traceback: Any = error.__traceback__
    while traceback.tb_next is not None:
        traceback = traceback.tb_next
    frame = traceback.tb_frame
    is_ours = frame.f_code.co_filename.startswith(__file__.removesuffix("symbol.py"))
    return not is_ours and _instruction(frame.f_code, traceback.tb_lasti)[0] == "RAISE_VARARGS"


def _recording(op: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any) -> Any:
        return self._recorder.record(op, *((*others, self) if reflected else (self, *others)))

    return method


def _in_place(op: str) -> Callable[..., Any]:
    def method(self: Symbol, other: Any) -> Any:
        return self._recorder.record(op if self._node.dtype is None else f"{op}_", self, other)

    return method


for _attribute in _OPERATORS:
    _op = _attribute.removeprefix("true")
    setattr(Symbol, f"__{_attribute}__", _recording(_op))
    setattr(Symbol, f"__r{_attribute}__", _recording(_op, reflected=True))
    setattr(Symbol, f"__i{_attribute}__", _in_place(_op))
for _attribute in "neg invert abs eq ne lt le gt ge setitem contains".split():  # noqa: SIM905
    setattr(Symbol, f"__{_attribute}__", _recording(_attribute))
