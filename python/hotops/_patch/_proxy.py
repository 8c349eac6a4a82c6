"""What transformers' own forward functions are given as `self`, to change a step of theirs."""

from typing import Any


class Proxy:
    """Looks like the object it wraps, but for the attributes that it has itself."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)
