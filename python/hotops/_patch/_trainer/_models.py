"""Finds a trainer's models, and patches each one beneath the forwards that it has been given."""

import sys
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from hotops._patch import _walk
from hotops._patch._classes import original_class, rule_of
from hotops._patch._logits._owner import Owner
from hotops._patch._report import Report, TrainerReport
from hotops._patch._trainer import _forwards
from hotops._patch._trainer._code import CannotFollow, has_own_loss, words_in_loss
from hotops._patch._trainer._distillation import DIVERGENCE_LOSS, distillation_methods
from hotops._patch._trainer._forwards import Link
from hotops._patch._trainer._fused_head import FUSED_HEAD, replace_fused_head

PatchModel = Callable[..., Report]


def is_trainer(value: object) -> bool:
    # Importing it takes seconds, and whoever has a trainer has done so.
    module = sys.modules.get("transformers.trainer")
    return module is not None and isinstance(value, module.Trainer)


def patch_trainer(trainer: Any, patch_model: PatchModel) -> Report:
    _remove_methods(trainer)
    models = _models(trainer)
    is_trl = any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)
    has_fused_head = bool(words_in_loss(trainer) & {FUSED_HEAD, DIVERGENCE_LOSS})
    patch_policy = patch_model
    if has_own_loss(trainer) or (is_trl and not has_fused_head):
        patch_policy = partial(_patch_keeping_logits, patch_model)
    reports = {
        name: _patch(model, patch_policy if name == "model" else patch_model)
        for name, model in models.items()
    }
    if is_trl:
        _replace_heads(trainer, models, reports)
    if getattr(trainer, "model_init", None) is not None:  # `train` then starts with a new model.

        def call_model_init(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            model = type(trainer).call_model_init(trainer, *args, **kwargs)
            _patch(model, patch_policy)
            return model

        _add_methods(trainer, {"call_model_init": call_model_init})
    return TrainerReport(reports)


def unpatch_trainer(trainer: Any) -> None:
    _remove_methods(trainer)
    for model in _models(trainer).values():
        unpatch_model(model)


def unpatch_model(model: nn.Module) -> None:
    _walk.unpatch(model)
    for module in model.modules():
        _point_at_class(module)


def _models(trainer: Any) -> dict[str, nn.Module]:
    found = {name: getattr(trainer, name, None) for name in ("model", "ref_model", "teacher_model")}
    teachers = getattr(trainer, "teacher_models", None)
    for key, teacher in teachers.items() if isinstance(teachers, dict) else ():
        found["teacher_model" if key is None else f"teacher_models[{key!r}]"] = teacher
    return {
        name: trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
        for name, model in found.items()
        if isinstance(model, nn.Module)
    }


def _patch(model: nn.Module, patch_model: PatchModel) -> Report:
    with _forwards.chains_hidden(model):
        report = patch_model(model)
    for module in model.modules():
        _point_at_class(module)
    return report


def _patch_keeping_logits(patch_model: PatchModel, model: nn.Module) -> Report:
    """A call with labels would otherwise leave the logits of padding without meaning."""
    report = patch_model(model, keep_logits=True)
    for name, module in model.named_modules():
        if isinstance(rule_of(module), Owner):
            report.swapped[name] += " (keeps logits and padding, which the trainer's loss may read)"
    return report


def _point_at_class(module: nn.Module) -> None:
    """Makes the instance's chain of forwards end in its present class. TRL's head comes back."""

    def replace(link: Link) -> Link:
        if not _forwards.is_class_forward(module, link):
            return link
        theirs: Link = original_class(module).forward
        return theirs if rule_of(module) is None else _forwards.current_forward(theirs)

    _forwards.replace_links(module, replace)


def _replace_heads(trainer: Any, models: dict[str, nn.Module], reports: dict[str, Report]) -> None:
    """Replaces TRL's head in each model, and says so under the name of the model's own head."""
    words = words_in_loss(trainer)
    distillation: dict[str, Link] = {}
    for name, model in models.items():
        if (head := _head_name(model)) is None:
            continue
        label, report = original_class(model.get_submodule(head)).__name__, reports[name]
        try:
            if DIVERGENCE_LOSS in words:
                op, distillation = "linear_kl_div", distillation_methods(trainer)
            elif FUSED_HEAD in words:
                op = "linear_log_probs"
                replace_fused_head(model, getattr(trainer.args, "loss_type", None) == "nll")
            else:
                raise CannotFollow(f"{type(trainer).__name__} uses no fused head that hotops knows")
            _check_options(trainer)
        except CannotFollow as reason:
            report.swapped.pop(head, None)
            report.left_alone[head] = f"{label}: TRL keeps its own head, as {reason}"
        else:
            report.left_alone.pop(head, None)
            report.swapped[head] = f"{label}: {op} in place of TRL's head"
    _add_methods(trainer, distillation)


def _check_options(trainer: Any) -> None:
    """For the report only. Each call decides from its arguments, and drops padding either way."""
    if getattr(trainer.accelerator.state.deepspeed_plugin, "zero_stage", None) == 3:
        raise CannotFollow("DeepSpeed's ZeRO-3 partitions the weight")
    if getattr(getattr(trainer, "vllm_generation", None), "return_sampling_mask", False):
        raise CannotFollow("it normalises over the tokens that vLLM sampled from")
    if getattr(trainer.args, "score_centering", False):
        raise CannotFollow("score_centering scores several tokens at each position")


def _head_name(model: Any) -> str | None:
    """None for a model without a vocabulary to score, such as a reward model."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return next((name for name, module in model.named_modules() if module is head), None)


def _add_methods(trainer: Any, methods: dict[str, Link]) -> None:
    for name, method in methods.items():
        vars(trainer).setdefault(name, MethodType(_forwards.mark(method, None), trainer))


def _remove_methods(trainer: Any) -> None:
    for name, value in list(vars(trainer).items()):
        if isinstance(value, MethodType) and _forwards.replaced_by(value.__func__) is None:
            delattr(trainer, name)
