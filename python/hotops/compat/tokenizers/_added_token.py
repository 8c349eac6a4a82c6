"""A token that is matched in the text before the model sees it."""

from typing import Any

FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class AddedToken:
    """As `tokenizers.AddedToken`. By default, a token is `normalized` if not `special`."""

    def __init__(
        self,
        content: str = "",
        single_word: bool = False,
        lstrip: bool = False,
        rstrip: bool = False,
        normalized: bool | None = None,
        special: bool = False,
    ) -> None:
        self.content = content
        self.single_word = single_word
        self.lstrip = lstrip
        self.rstrip = rstrip
        self.special = special
        self._normalized = normalized

    @property
    def normalized(self) -> bool:
        return not self.special if self._normalized is None else self._normalized

    def __eq__(self, other: object) -> bool:
        return all(getattr(self, name) == getattr(other, name, None) for name in FIELDS)

    def __hash__(self) -> int:
        return hash(self.content)

    def __str__(self) -> str:
        return self.content

    def __repr__(self) -> str:
        flags = ", ".join(f"{name}={getattr(self, name)}" for name in FIELDS[1:])
        return f"AddedToken({self.content!r}, {flags})"


def token_fields(token: Any, *, make_special: bool) -> dict[str, Any]:
    """The tokenizer.json entry, without its id, of a string or either library's `AddedToken`."""
    if isinstance(token, str):
        token = AddedToken(token)
    if not all(hasattr(token, name) for name in FIELDS):
        raise TypeError(f"tokens: expected str or AddedToken, got {type(token).__name__}")
    if make_special:
        # In place, as `tokenizers` does it: only the token knows if `normalized` follows `special`.
        token.special = True
    return {name: getattr(token, name) for name in FIELDS}
