"""Moves an existing model onto hotops's kernels, by changing the classes of its modules."""

from functools import partial
from typing import TYPE_CHECKING

from torch import nn

from hotops._patch import _walk
from hotops._patch._report import Report
from hotops._patch._trainer import is_trainer, patch_trainer, unpatch_model, unpatch_trainer

if TYPE_CHECKING:
    from transformers import Trainer

__all__ = ["patch", "unpatch"]


def patch(model: "nn.Module | Trainer", *, keep_logits: bool = False, fp8: bool = False) -> Report:
    """Moves `model` onto hotops's kernels, in place, and returns a printable report.

    Parameters, state-dict keys and hooks stay as they are, and so does code that hotops does not
    recognise. In training, logits are computed only if something reads them, unless `keep_logits`.
    With `fp8`, the matmuls of large linear layers run in FP8, which changes the results slightly.

    Given a trainer of transformers or TRL, it patches the policy, reference and teacher models.
    """
    patch_model = partial(_walk.patch, keep_logits=keep_logits, fp8=fp8)
    if isinstance(model, nn.Module):
        return patch_model(model)
    _check_trainer("patch", model)
    return patch_trainer(model, patch_model)


def unpatch(model: "nn.Module | Trainer") -> None:
    """Undoes `patch`, for a model or a trainer."""
    if isinstance(model, nn.Module):
        unpatch_model(model)
    else:
        _check_trainer("unpatch", model)
        unpatch_trainer(model)


def _check_trainer(function: str, model: object) -> None:
    if not is_trainer(model):
        raise TypeError(
            f"{function}: expected model to be a torch.nn.Module, "
            f"but got {type(model).__name__}. A transformers.Trainer is accepted too."
        )
