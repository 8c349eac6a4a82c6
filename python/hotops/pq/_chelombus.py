"""Lets the estimators' methods also be called the way chelombus's are."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Method = TypeVar("Method", bound=Callable[..., Any])

# chelombus hands these to scikit-learn's KMeans. They are listed by name, so that any other
# unknown option is still an error.
KMEANS_OPTIONS = ("algorithm", "copy_x", "n_init", "random_state", "tol")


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
