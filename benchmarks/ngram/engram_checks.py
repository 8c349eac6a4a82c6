"""Checks a contender against the plain layer in float32, before it is timed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ngram import Engram
from ngram.engram_contenders import CONTENDERS, Trial, key_and_value, rms_norm, table_rows

TABLE = "embedding.weight"
# Large enough that rounding the table to bfloat16 doesn't hide the update.
CHECK_LEARNING_RATE = 0.5


@torch.no_grad()
def draw_hidden(layer: Engram, ids: Tensor) -> Tensor:
    """Random hidden states whose gate scores have a magnitude of about 0.5 to 2.

    The gate's slope is unbounded at a score of zero, where rounding would dominate the gradients.
    """
    direction = F.normalize(key_and_value(layer, ids)[0].float() * layer.query_norm, dim=3)
    noise = torch.randn_like(direction)
    along = (noise * direction).sum(3, keepdim=True)
    wanted = torch.empty_like(along).uniform_(0.5, 2).copysign(along)
    return (noise + (wanted - along) * direction).to(layer.query_norm.dtype)


class Reference:
    def __init__(self, layer: Engram, hidden: Tensor, ids: Tensor, upstream: Tensor) -> None:
        self._used_rows = table_rows(layer, ids).unique()
        self._expected = self._results(
            Trial(CONTENDERS["eager"], layer, hidden.float(), ids, upstream.float())
        )

    def errors(self, trial: Trial, rowwise: bool) -> dict[str, float]:
        """Takes the trial's first step. Returns each result's relative error."""
        results = self._results(trial)
        errors = {name: _error(results[name], exact) for name, exact in self._expected.items()}

        (group,) = trial.optimizer.param_groups
        rate, group["lr"] = group["lr"], CHECK_LEARNING_RATE
        before = trial.table.detach()[self._used_rows].float()
        trial.update()
        group["lr"] = rate
        moved = before - trial.table.detach()[self._used_rows]
        # Adam's first step divides the gradient by its own magnitude.
        gradient = results[TABLE].float()
        direction = rms_norm(gradient, gradient.new_ones(())) if rowwise else gradient.sign()
        return errors | {"update": _error(moved, CHECK_LEARNING_RATE * direction)}

    def _results(self, trial: Trial) -> dict[str, Tensor]:
        trial.forward()
        trial.backward()
        results = {name: parameter.grad for name, parameter in trial.layer.named_parameters()}
        results[TABLE] = results[TABLE].float().to_dense()[self._used_rows]
        return results | {"output": trial.output.detach(), "hidden": trial.hidden.grad}


def _error(result: Tensor, expected: Tensor) -> float:
    return ((result - expected).norm() / expected.norm()).nan_to_num(torch.inf).item()
