"""The checks of scalar arguments that all domains share. Each returns the checked value."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

MAX_INT64 = 2**63 - 1

# An upper bound this large only guards against overflow, so error messages leave it out.
_NO_REAL_LIMIT = 2**62

_Choice = TypeVar("_Choice")


def checked_int(name: str, value: Any, low: int = 0, high: int | None = MAX_INT64) -> int:
    """`value` as an int. It may be anything that Python takes as an index, except a bool."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"expected {name} to be an integer, but got {value!r}")
    if low <= number and (high is None or number <= high):
        return number
    is_open = high is None or (number < low and high >= _NO_REAL_LIMIT)
    allowed = f"at least {low}" if is_open else f"from {low} to {high:,}"
    raise ValueError(f"expected {name} to be {allowed}, but got {number}")


def checked_share(name: str, value: object) -> float:
    """`value` as a float from 0 to 1."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"expected {name} to be a number, but got {value!r}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"expected {name} to be from 0 to 1, but got {value}")
    return float(value)


def checked_bool(name: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"expected {name} to be a bool, but got {value!r}")
    return bool(value)


def checked_choice(name: str, value: _Choice, choices: Sequence[object]) -> _Choice:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"expected {name} to be one of {listed}, but got {value!r}")
    return value
