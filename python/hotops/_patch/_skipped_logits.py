"""What a model's output holds in place of logits that were never computed."""

from typing import Any, NoReturn

_MESSAGE = (
    "hotops.patch skips the logits when a model trains with labels. To get them, call "
    "hotops.patch(model, keep_logits=True) or model.eval(), or leave the labels out."
)


class SkippedLogits:
    """Raises an error that explains itself when it is used as a tensor or a sequence.

    None would vanish from the output, and move the fields after it.
    """

    __slots__ = ()

    def __init__(self, unread: object = None) -> None:
        """DataParallel gathers its replicas' outputs as `type(x)(map(f, zip(*outputs)))`.

        That works here because the argument is never read, and iteration fails only at `next`.
        """

    def __repr__(self) -> str:
        return f"<{_MESSAGE}>"

    def __iter__(self) -> "SkippedLogits":
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_MESSAGE)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(_MESSAGE)

    __next__ = __len__ = __bool__ = __contains__ = __getitem__ = __array__ = _refuse
    __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __truediv__ = __matmul__ = _refuse

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(_MESSAGE)


SKIPPED_LOGITS = SkippedLogits()
