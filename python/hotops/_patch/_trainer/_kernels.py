"""Our ops, with the arguments and results of TRL's two autograd functions."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from hotops._patch._trainer._code import CannotFollow
from hotops._patch._trainer._early import TermsOfSum
from hotops._patch._transfers import rounded_count
from hotops.nn import functional
from hotops.nn._fast_path import autocast_dtype, is_eager_training, is_ordinary


class StandIn:
    """`apply` calls the function of TRL's, `theirs`, for what our op doesn't cover."""

    apply: Callable[..., Any]

    def __init__(self, theirs: Any) -> None:
        self.theirs = theirs
        _, *names = inspect.signature(theirs.forward).parameters
        if names != list(inspect.signature(self.apply).parameters):
            raise CannotFollow(f"{theirs.__name__} takes other arguments than hotops knows")


class LogProbs(StandIn):
    expects_sum = False  # Whether the loss is likely to weigh all tokens alike.

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None,
        logit_scale: float,
        outputs: tuple[str, ...],
        support_ids: Tensor | None,
        score_ids: Tensor | None,
        vocab_size: int | None,
    ) -> Any:
        scales = temperature, logit_scale, final_logit_softcapping
        has_subsets = support_ids is not None or score_ids is not None
        if has_subsets or not _is_covered([hidden, weight, bias], scales):
            return self.theirs.apply(
                *(hidden, weight, bias, targets, temperature, chunk_size, final_logit_softcapping),
                *(logit_scale, outputs, support_ids, score_ids, vocab_size),
            )
        names = "log_sum_sq_probs", "mean_logits", "is_top1"
        has_entropy, count = "entropy" in outputs, len(hidden)
        # Offloading activations, with saved-tensor hooks, would move the early gradients too.
        is_early = self.expects_sum and is_eager_training(hidden)
        has_statistics = is_early or any(name in outputs for name in names)

        def score(hidden: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Any:
            return functional.linear_log_probs(
                _rounded_up(hidden),
                _first_rows(weight, vocab_size),
                _rounded_up(targets.long(), -100),
                linear_bias=_first_rows(bias, vocab_size),
                temperature=temperature,
                softcap=final_logit_softcapping,
                logit_scale=logit_scale,
                **options,
            )

        def score_again(*operands: Any) -> Any:
            self.expects_sum = False
            return score(*operands)[:count]

        operands = hidden.to(autocast_dtype(hidden) or hidden.dtype), weight, bias
        results = score(
            *operands,
            reduction="sum" if is_early else "none",
            return_entropy=has_entropy,
            return_statistics=has_statistics,
        )
        first, *rest = results if has_entropy or has_statistics else [results]
        if is_early:
            terms = rest[-1].log_probs[:count]
            first = TermsOfSum.apply(first, terms, score_again, *operands)  # type: ignore[no-untyped-call]
        found = [first, rest[0] if has_entropy else None]
        found += [getattr(rest[-1], name) if name in outputs else None for name in names]
        return *(_first_rows(each, count) for each in found), None


class SummedDivergence(StandIn):
    """Returns the sum, which is all that TRL needs. Its gradients then take one matmul less."""

    def apply(
        self,
        student_hidden: Tensor,
        student_weight: Tensor,
        student_bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        beta: float,
        temperature: float,
        student_logit_scale: float,
        student_final_logit_softcapping: float | None,
        teacher_logit_scale: float,
        teacher_final_logit_softcapping: float | None,
        vocab_size: int | None,
    ) -> Any:
        tensors = [student_hidden, student_weight, student_bias]
        tensors += [teacher_hidden, teacher_weight, teacher_bias]
        scales = [temperature, student_logit_scale, student_final_logit_softcapping]
        scales += [teacher_logit_scale, teacher_final_logit_softcapping]
        if not _is_covered(tensors, scales):
            return self.theirs.apply(*tensors, beta, *scales, vocab_size)
        if vocab_size is None:  # TRL reads no more rows of the teacher's head than the student has.
            vocab_size = len(student_weight)
        # The op runs both heads in the student's dtype, which must not round the teacher's.
        dtype = torch.promote_types(student_hidden.dtype, teacher_hidden.dtype)
        loss, entropy = functional.linear_kl_div(
            _rounded_up(student_hidden.to(dtype)),
            _first_rows(student_weight, vocab_size),
            _rounded_up(teacher_hidden),
            _first_rows(teacher_weight, vocab_size),
            mask=_rounded_up(student_hidden.new_ones(len(student_hidden), dtype=torch.bool)),
            temperature=temperature,
            beta=beta,
            reduction="sum",
            linear_bias=_first_rows(student_bias, vocab_size),
            softcap=student_final_logit_softcapping,
            logit_scale=student_logit_scale,
            teacher_bias=_first_rows(teacher_bias, vocab_size),
            teacher_softcap=teacher_final_logit_softcapping,
            teacher_logit_scale=teacher_logit_scale,
            return_entropy=True,
        )
        return loss, entropy.detach()[: len(student_hidden)]


def skips_unscored_tokens(device: torch.device) -> bool:
    """In place of TRL's `_use_triton`, which also decides that. TRL scores all tokens on a CPU."""
    return device.type in ("cpu", "cuda")


def _is_covered(tensors: Iterable[Tensor | None], scales: Iterable[float | None]) -> bool:
    # Only TRL's functions gather a parameter that DeepSpeed's ZeRO-3 has partitioned.
    are_plain = all(t is None or (is_ordinary(t) and not hasattr(t, "ds_id")) for t in tensors)
    return are_plain and all(each is None or each > 0 for each in scales)


def _rounded_up(tokens: Tensor, value: int = 0) -> Tensor:
    """Adds a few rows, so that the matmuls see few different shapes."""
    if torch.compiler.is_compiling():
        return tokens
    extra = rounded_count(len(tokens)) - len(tokens)
    return torch.cat([tokens, tokens.new_full((extra, *tokens.shape[1:]), value)])


def _first_rows(tensor: Any, count: int | None) -> Any:
    """Even a slice of all the rows would copy the gradient."""
    return tensor if tensor is None or count is None or count >= len(tensor) else tensor[:count]
