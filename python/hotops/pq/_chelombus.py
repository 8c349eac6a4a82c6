"""Lets the estimators' methods also be called the way chelombus's are."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch

from hotops._arguments import checked_int
from hotops.pq._codebook import MAX_SEED

Method = TypeVar("Method", bound=Callable[..., Any])

# chelombus hands these to scikit-learn's KMeans. They are listed by name, so that any other
# unknown option is still an error.
KMEANS_OPTIONS = ("algorithm", "copy_x", "n_init", "random_state", "tol")


def chelombus_seed(options: dict[str, Any]) -> int | None:
    """The seed that `random_state` asks for, if any. Refuses options that a fit can't honour.

    `algorithm` and `copy_x` change no result, and training until no codeword moves meets any `tol`.
    """
    for name in options:
        if name not in KMEANS_OPTIONS:
            raise TypeError(f"fit() got an unexpected keyword argument {name!r}")
    if (starts := options.get("n_init", 1)) not in (1, "auto"):
        raise ValueError(
            f"expected n_init to be 1 or 'auto', since the encoder makes one k-means++ start, but "
            f"got {starts!r}. To compare several starts, fit with several seeds"
        )
    state = options.get("random_state")
    if isinstance(state, np.random.RandomState):
        return int(state.randint(2**31))
    return None if state is None else checked_int("random_state", state, 0, MAX_SEED)


def chelombus_call(
    data: str, *positional: str, ignored: tuple[str, ...] = ()
) -> Callable[[Method], Method]:
    """Accepts the data under the name `data`, and `positional` after it where `y` would be."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(self: object, *arguments: Any, **options: Any) -> Any:
            if not arguments and data in options:
                arguments = (options.pop(data),)
            named = dict(zip(positional, arguments[1:], strict=False))
            if named and isinstance(arguments[1], int | str | torch.device):
                arguments = (arguments[0], *arguments[1 + len(named) :])
            else:
                named = {}
            kept = {name: value for name, value in options.items() if name not in ignored}
            return method(self, *arguments, **named, **kept)

        return cast(Method, call)

    return decorate
