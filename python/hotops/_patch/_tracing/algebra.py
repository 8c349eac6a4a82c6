"""Brings traced arithmetic to a normal form, in which different spellings of a formula are equal.

A formula is a polynomial. Its variables are tensors, and functions such as `mean` of formulas.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from numbers import Real
from typing import Any

from hotops._patch._tracing.symbol import Node, Unrecognised
from hotops._patch._tracing.trace import describe

_Monomial = frozenset[tuple[Hashable, float]]  # Variables and their exponents.


class Formula:
    def __init__(self, terms: Iterable[tuple[_Monomial, float]]) -> None:
        sums: dict[_Monomial, float] = defaultdict(float)
        for monomial, coefficient in terms:
            sums[monomial] += coefficient
        self.terms = {monomial: total for monomial, total in sums.items() if total != 0}
        # Code writes constants such as sqrt(2 / pi) to more or fewer digits than float32 holds.
        self._key = frozenset((monomial, f"{c:.7e}") for monomial, c in self.terms.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __add__(self, other: "Formula | float") -> "Formula":
        return Formula([*self.terms.items(), *as_formula(other).terms.items()])

    def __sub__(self, other: "Formula | float") -> "Formula":
        return self + as_formula(other) * -1

    def __mul__(self, other: "Formula | float") -> "Formula":
        pairs = [(a, b) for a in self.terms.items() for b in as_formula(other).terms.items()]
        if len(pairs) > 256:
            raise Unrecognised("its formula is too long")
        return Formula((_product(a[0], b[0]), a[1] * b[1]) for a, b in pairs)

    def __pow__(self, exponent: float) -> "Formula":
        if exponent in (1, 2, 3):
            return self * (self ** (exponent - 1) if exponent > 1 else 1)
        if len(self.terms) == 1:
            ((monomial, coefficient),) = self.terms.items()
            # sqrt(x * x) is not x, so other roots stay whole.
            if exponent == -1 or (coefficient > 0 and all(_is_width(v) for v, _ in monomial)):
                powers = frozenset((name, power * exponent) for name, power in monomial)
                return Formula([(powers, coefficient**exponent)])
        return Formula([(frozenset({(("base", self), exponent)}), 1.0)])


def _product(a: _Monomial, b: _Monomial) -> _Monomial:
    powers = dict(a)
    for name, power in b:
        powers[name] = powers.get(name, 0) + power
    return frozenset(each for each in powers.items() if each[1] != 0)


def _is_width(name: Hashable) -> bool:
    return name == ("width",)


def as_formula(value: Formula | float) -> Formula:
    return value if isinstance(value, Formula) else Formula([(frozenset(), float(value))])


def variable(*name: Hashable) -> Formula:
    return Formula([(frozenset({(name, 1)}), 1.0)])


WIDTH = variable("width")  # The size of the last dim.
DEFAULT_EPS = variable("eps")  # That of torch's RMS norm.


def mean(x: Formula) -> Formula:
    """Over the last dim, which it keeps."""
    return variable("mean", x)


def normalized(x: Formula, eps: Formula | float, subtract_mean: bool) -> Formula:
    x = x - mean(x) if subtract_mean else x
    return x * (mean(x**2) + eps) ** -0.5


def in_groups(x: Formula, size: int) -> Formula:
    """With the last dim cut into groups of this size."""
    return variable("groups", x, size)


def joined(groups: Formula) -> Formula:
    return variable("joined", groups)


def _gelu_tanh(x: Formula) -> Formula:
    return x * 0.5 * (variable("tanh", (x + x**3 * 0.044715) * math.sqrt(2 / math.pi)) + 1)


# By the names that the kernels have for them.
ACTIVATIONS: dict[str, Callable[[Formula], Formula]] = {
    "silu": lambda x: x * variable("sigmoid", x),
    "gelu": lambda x: x * 0.5 * (variable("erf", x * math.sqrt(0.5)) + 1),
    "gelu_tanh": _gelu_tanh,
    "squared_relu": lambda x: variable("relu", x) ** 2,
}


class Evaluator:
    """Gives the formula of a node. A subclass may give a meaning to more ops, as `op_<name>`."""

    def __init__(self) -> None:
        self.widths: set[int] = set()  # The `normalized_shape`s that the code gave as constants.
        self.needs_flat_weight = False  # The code gave the weight's shape as `normalized_shape`.
        self.group_sizes: set[int] = set()
        self.has_sum = False  # It is taken to be over the whole last dim, which a group's is not.
        self._formulas: dict[Node, Formula] = {}

    def __call__(self, value: Any) -> Formula:
        if isinstance(value, Real):
            return as_formula(float(value))
        if not isinstance(value, Node):
            raise Unrecognised(f"it uses a {type(value).__name__} in place of a tensor")
        if value not in self._formulas:
            self._formulas[value] = self.evaluate(value)
        return self._formulas[value]

    def evaluate(self, node: Node) -> Formula:
        if _is_last_size(node):
            return WIDTH
        if node.op in ("sigmoid", "tanh", "erf", "relu") and not _is_in_place(node):
            return variable(node.op, self(node.args[0]))
        if (method := getattr(self, f"op_{node.op}", None)) is None:
            raise Unrecognised(f"it also uses {describe(node)}")
        try:
            formula: Formula = method(*node.args, **node.kwargs)
        except (TypeError, KeyError):
            raise Unrecognised(f"it gives {describe(node)} other arguments") from None
        return formula

    def op_input(self, name: str) -> Formula:
        return variable("input", name)

    def op_weight(self, name: str) -> Formula:
        return variable("weight", name)

    def op_cast(self, x: Node, dtype: Any) -> Formula:
        return self(x)

    def op_contiguous(self, x: Node) -> Formula:
        return self(x)

    def op_reshape(self, x: Node, *shape: Any) -> Formula:
        leading, *last = shape[0] if len(shape) == 1 else shape
        if _is_leading_dims(leading) and len(last) == 1:
            return joined(self(x))
        if _is_leading_dims(leading) and len(last) == 2:
            return self.op_unflatten(x, -1, tuple(last))
        raise Unrecognised("it also uses reshape")

    def op_unflatten(self, x: Node, dim: int, sizes: tuple[Any, ...]) -> Formula:
        if dim != -1 or len(sizes) != 2 or not isinstance(sizes[1], int) or sizes[1] < 1:
            raise Unrecognised("it cuts its input into groups whose size hotops can't tell")
        self.group_sizes.add(sizes[1])
        return in_groups(self(x), sizes[1])

    def op_flatten(self, x: Node, start_dim: int = 0) -> Formula:
        if start_dim != -2:
            raise Unrecognised("it also uses flatten")
        return joined(self(x))

    def op_neg(self, x: Node) -> Formula:
        return self(x) * -1

    def op_add(self, x: Any, y: Any) -> Formula:
        return self(x) + self(y)

    def op_sub(self, x: Any, y: Any) -> Formula:
        return self(x) - self(y)

    def op_mul(self, x: Any, y: Any) -> Formula:
        return self(x) * self(y)

    def op_div(self, x: Any, y: Any) -> Formula:
        return self(x) * self(y) ** -1

    def op_pow(self, x: Node, exponent: Any) -> Formula:
        return self(x) ** float(exponent)

    def op_square(self, x: Node) -> Formula:
        return self(x) ** 2

    def op_sqrt(self, x: Node) -> Formula:
        return self(x) ** 0.5

    def op_rsqrt(self, x: Node) -> Formula:
        return self(x) ** -0.5

    def op_reciprocal(self, x: Node) -> Formula:
        return self(x) ** -1

    def op_mean(self, x: Node, dim: Any = None, keepdim: bool = False) -> Formula:
        if dim not in (-1, (-1,)) or not keepdim:
            raise Unrecognised("it reduces over more than the last dim, or drops that")
        return mean(self(x))

    def op_sum(self, x: Node, dim: Any = None, keepdim: bool = False) -> Formula:
        self.has_sum = True
        return self.op_mean(x, dim, keepdim) * WIDTH

    def op_var(
        self, x: Node, dim: Any, unbiased: bool = True, keepdim: bool = False, correction: int = 1
    ) -> Formula:
        if unbiased and correction:
            raise Unrecognised("it uses the unbiased variance")
        return mean((self(x) - self.op_mean(x, dim, keepdim)) ** 2)

    def op_silu(self, x: Node, inplace: bool = False) -> Formula:
        if inplace:
            raise Unrecognised("it works in place")
        return ACTIVATIONS["silu"](self(x))

    def op_gelu(self, x: Node, approximate: str = "none") -> Formula:
        return ACTIVATIONS[{"none": "gelu", "tanh": "gelu_tanh"}[approximate]](self(x))

    def op_rms_norm(
        self, x: Node, normalized_shape: Any, weight: Any = None, eps: Any = None
    ) -> Formula:
        self._check_shape(normalized_shape, weight)
        y = normalized(self(x), DEFAULT_EPS if eps is None else self(eps), subtract_mean=False)
        return y if weight is None else y * self(weight)

    def op_layer_norm(
        self, x: Node, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
    ) -> Formula:
        self._check_shape(normalized_shape, weight)
        y = normalized(self(x), self(eps), subtract_mean=True)
        return (y if weight is None else y * self(weight)) + self(0 if bias is None else bias)

    def _check_shape(self, shape: Any, weight: Any) -> None:
        if isinstance(shape, tuple) and len(shape) == 1:
            if isinstance(shape[0], int):
                self.widths.add(shape[0])
                return
            if _is_last_size(shape[0]):
                return
        elif isinstance(shape, Node):
            if shape.op == "shape" and weight is not None and shape.args[0].op == "weight":
                self.needs_flat_weight = True
                return
            if shape.op == "getitem" and shape.args[1] == slice(-1, None):
                return self._check_shape((Node("getitem", (shape.args[0], -1), {}),), weight)
        raise Unrecognised("it normalises over more than the last dim")


def _is_in_place(node: Node) -> bool:
    return any((*node.args[1:], *node.kwargs.values()))


def _is_last_size(node: Any) -> bool:
    """Whether it is `x.shape[-1]`."""
    is_item = isinstance(node, Node) and node.op == "getitem" and node.args[1] == -1
    return is_item and _is_shape_of_input(node.args[0])


def _is_leading_dims(node: Any) -> bool:
    """Whether it is `*x.shape[:-1]`, or the `leading` of `*leading, last = x.shape`."""
    if not (isinstance(node, Node) and node.op == "rest"):
        return False
    source, *around = node.args
    if source.op == "getitem" and source.args[1] == slice(None, -1):
        return around == [0, 0] and _is_shape_of_input(source.args[0])
    return around == [0, 1] and _is_shape_of_input(source)


def _is_shape_of_input(shape: Node) -> bool:
    """Or of a tensor that is computed from inputs alone, element by element."""
    sources = {each.op for each in shape.ancestors() - {shape}}
    return shape.op == "shape" and sources <= {"input", "cast", "mul", "silu"}
