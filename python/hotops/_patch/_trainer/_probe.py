"""Runs TRL's function and ours on a few numbers, as their names alone prove nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hotops._patch._trainer._code import CannotFollow


def sample(*shape: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def check_agreement(
    name: str, call: Callable[..., Any], theirs: Any, ours: Any, operands: list[Tensor]
) -> None:
    """Compares the results of `call(function, *operands)`, and the operands' gradients."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        try:
            expected = _outcome(call, theirs, operands)
            torch.testing.assert_close(
                _outcome(call, ours, operands), expected, rtol=1e-4, atol=1e-4
            )
        except AssertionError as error:
            raise CannotFollow(f"{name} gives other results than hotops's op") from error
        except Exception as error:  # An unknown release may fail in any way.
            raise CannotFollow(f"trying {name} raised {error!r}") from error


def _outcome(call: Callable[..., Any], function: Any, operands: list[Tensor]) -> list[Any]:
    leaves = [each.clone().requires_grad_() for each in operands]
    results = list(call(function, *leaves))
    trained = [each for each in results if each is not None and each.requires_grad]
    weights = [sample(*each.shape, seed=seed) for seed, each in enumerate(trained)]
    return [*results, *torch.autograd.grad(trained, leaves, weights)]
