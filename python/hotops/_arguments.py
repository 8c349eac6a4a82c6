"""The checks of arguments that all domains share."""

import operator
from typing import Any

MAX_INT64 = 2**63 - 1

# An upper bound from here up only keeps a value within its type, and would clutter a message.
_NO_REAL_LIMIT = 2**62


def checked_int(name: str, value: Any, low: int, high: int | None = MAX_INT64) -> int:
    """`value` as an int. It may be anything that Python takes as an index."""
    try:
        number = operator.index(value)
    except TypeError:
        raise not_an_integer(name, value) from None
    if low <= number and (high is None or number <= high):
        return number
    is_open = high is None or (number < low and high >= _NO_REAL_LIMIT)
    allowed = f"at least {low}" if is_open else f"from {low} to {high:,}"
    raise ValueError(f"expected {name} to be {allowed}, but got {number}")


def not_an_integer(name: str, value: object) -> TypeError:
    return TypeError(f"expected {name} to be an integer, but got {value!r}")
