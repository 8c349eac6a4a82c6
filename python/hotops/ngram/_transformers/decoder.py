"""Finds a transformers model's decoder layers, and the shape of the hidden state between them."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# The batch and length of the trial input. They differ, so that each dim can be recognised.
_TRIAL_SHAPE = (2, 7)


class Decoder(NamedTuple):
    stack: Any  # The module that calls the decoder layers.
    blocks: nn.ModuleList
    # In a multimodal model, the models that contain the stack, outermost first.
    outer_models: list[nn.Module]


class Branches(NamedTuple):
    """How many residual branches there are, and their dim in a 4-D hidden state."""

    number: int = 1
    dim: int = 2


class _Reached(Exception):
    """Ends the trial run at the first decoder layer, and carries that layer's input."""


def find_decoder(model: Any) -> Decoder:
    from transformers import PreTrainedModel

    if not model.config.is_encoder_decoder:
        models = {n: m for n, m in model.named_modules() if isinstance(m, PreTrainedModel)}
        for name, stack in models.items():
            if "input_ids" not in inspect.signature(stack.forward).parameters:
                continue
            depth = getattr(stack.config, "num_hidden_layers", None)
            for child in stack.children():
                if isinstance(child, nn.ModuleList) and len(child) == depth:
                    outer: list[nn.Module] = [
                        m for n, m in models.items() if not n or name.startswith(n + ".")
                    ]
                    return Decoder(stack, child, [] if stack.config is model.config else outer)
    raise ValueError(
        f"attach: expected a model with one stack of decoder layers, but got {type(model).__name__}"
    )


def find_branches(model: Any, decoder: Decoder) -> Branches:
    """Runs the model up to its first decoder layer, and refuses it if Engram does not fit there."""
    refusal = f"attach: can't add Engram layers to a {type(model).__name__}"
    try:
        hidden = _first_hidden_state(model, decoder)
    except Exception as error:
        # Sharded or meta weights can't run here. Each call checks the hidden state's shape anyway.
        if not all(is_whole(parameter) for parameter in model.parameters()):
            return Branches()
        raise ValueError(f"{refusal}, as its decoder does not run on input_ids alone") from error
    if hidden is None:
        raise ValueError(f"{refusal}, as input_ids do not reach its decoder layers")
    width, shape = decoder.stack.config.hidden_size, tuple(hidden.shape)
    if len(shape) == 3 and shape[:2] == _TRIAL_SHAPE and shape[2] % width == 0:
        return Branches(shape[2] // width)
    for dim in 2, 0:
        if len(shape) == 4 and (*shape[:dim], *shape[dim + 1 :]) == (*_TRIAL_SHAPE, width):
            return Branches(shape[dim], dim)
    raise ValueError(
        f"{refusal}: for input_ids of shape {list(_TRIAL_SHAPE)}, its hidden state has shape "
        f"{list(shape)}, which is not a vector of size {width} for each token and branch"
    )


def is_whole(parameter: Tensor) -> bool:
    """Whether all its values are here, and it is neither sharded nor on the meta device."""
    return not (parameter.is_meta or parameter.numel() == 0 or hasattr(parameter, "placements"))


def _first_hidden_state(model: Any, decoder: Decoder) -> Tensor | None:
    def stop(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Reached(args[0] if args else kwargs.get("hidden_states"))

    def need_ids(stack: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not (args or kwargs.get("input_ids") is not None or decoder.outer_models):
            raise _Reached(None)

    device = next(decoder.stack.get_input_embeddings().parameters()).device
    modes = {module: module.training for module in model.modules()}
    hooks = [block.register_forward_pre_hook(stop, with_kwargs=True) for block in decoder.blocks]
    hooks.append(decoder.stack.register_forward_pre_hook(need_ids, with_kwargs=True))
    try:
        model.eval()  # So that dropout draws no random numbers.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            model(input_ids=torch.ones(_TRIAL_SHAPE, dtype=torch.long, device=device))
    except _Reached as reached:
        return reached.args[0] if isinstance(reached.args[0], Tensor) else None
    finally:
        for hook in hooks:
            hook.remove()
        for module, mode in modes.items():
            module.training = mode
    return None
