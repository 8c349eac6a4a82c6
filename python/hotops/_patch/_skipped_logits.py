"""What a model's output holds in place of logits that were never computed."""

from typing import Any, NoReturn

_MESSAGE = (
    "hotops.patch skips the logits when a model trains with labels. To get them, call "
    "hotops.patch(model, keep_logits=True) or model.eval(), or leave the labels out."
)


class SkippedLogits(tuple[()]):
    """Explains itself when it is used as a tensor.

    None would vanish from the output, and move the fields after it. As an empty tuple it passes
    through code that walks outputs for tensors, as DataParallel and accelerate do.
    """

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<{_MESSAGE}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_MESSAGE)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(_MESSAGE)

    __getitem__ = __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __truediv__ = __matmul__ = __array__ = _refuse

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(_MESSAGE)


SKIPPED_LOGITS = SkippedLogits()
