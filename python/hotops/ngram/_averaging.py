"""Keeps weight averaging from corrupting a hash's constants.

Averaging code treats every tensor of a module as a weight, buffers included. In float32 a
multiplier loses its low bits, and the hash would then fetch other rows. But the average of equal
constants is those constants, so a rounded copy is only compared with the module's value and never
stored. Different constants have no average, and raise an error.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

# The relative error of a few float32 operations.
_ROUNDING = 1e-6
# That of a long float32 EMA. Its two weights don't sum to exactly 1, which moves a value by up to
# 3e-8 / (1 - decay).
_DRIFT = 3e-4
_MAX_SUMMED_MODELS = 255


def was_rounded(saved: Mapping[str, Tensor]) -> bool:
    """Whether a checkpoint's constants have passed through floats. Exact multipliers are odd."""
    return any(
        value.is_floating_point() or (name == "multipliers" and not (value % 2).all())
        for name, value in saved.items()
        if not value.is_meta
    )


def unmatched_constants(saved: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> list[str]:
    """The names in `saved` whose values are not a rounded copy of those in `own`."""
    is_plain_cast = all(
        value.is_floating_point() and not value.frac().any() for value in saved.values()
    )

    def matches(value: Tensor, exact: Tensor) -> bool:
        if is_rounded_copy(value, exact, _ROUNDING if is_plain_cast else _DRIFT):
            return True
        # The settings are bytes, which overflow in `sum(values) / count`.
        return exact.dtype == torch.uint8 and any(
            is_rounded_copy(value, exact * count / count, _ROUNDING)
            for count in range(2, _MAX_SUMMED_MODELS + 1)
        )

    return [name for name in saved if not matches(saved[name], own[name])]


def is_truncated_copy(value: Tensor, exact: Tensor) -> bool:
    """Whether integers differ from `exact`, but only as an average cast back to integers would."""
    return not torch.equal(value.cpu(), exact.cpu()) and is_rounded_copy(value, exact)


def is_rounded_copy(value: Tensor, exact: Tensor, tolerance: float = _DRIFT) -> bool:
    """Whether `value` could have come from averaging `exact` with itself."""
    if value.shape != exact.shape:
        return False
    truncation = 0 if value.is_floating_point() else 1
    value, exact = (tensor.cpu().double().flatten() for tensor in (value, exact))
    error, allowed = value - exact, tolerance * exact
    if not ((-allowed - truncation <= error) & (error <= allowed)).all():
        return False
    # Drift can exceed the gap between two ids. But rounding keeps equal values equal and the others
    # in order, which another token map would not.
    order = exact.argsort()
    steps, noise = value[order].diff(), 2 * _ROUNDING * exact[order][1:]
    return bool(((steps >= -noise) & ((exact[order].diff() > 0) | (steps <= noise))).all())


def is_multiple(value: Tensor, exact: Tensor) -> bool:
    if value.shape != exact.shape:
        return False
    value, exact = value.cpu().double(), exact.cpu().double()
    scaled = exact * (value.sum() / exact.sum().clamp(min=1))
    return bool(((value - scaled).abs() <= _ROUNDING * scaled.abs()).all())
