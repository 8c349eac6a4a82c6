"""AdamW in a few launches, with gradient clipping and stochastic rounding."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from hotops._native import _C
from hotops._private_api import disable_dynamo, is_fsdp1_shard
from hotops.optim import _dtensors

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

Group = dict[str, Any]


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, fused with `clip_grad_norm_(params, max_grad_norm)`.

    After a step, `grad_norm` is the norm of all the gradients before clipping, as a tensor. If it
    is not finite, the step has changed nothing. The gradients themselves are only read.

    16-bit parameters are rounded stochastically, and so are bfloat16 moments. The noise depends
    only on the step and the parameter's place in this optimizer. float16 parameters have float32
    moments. `foreach`, `fused` and `capturable` are accepted, and make no difference.
    """

    # GradScaler then sets `grad_scale` and `found_inf`, and doesn't wait for the GPU.
    _step_supports_amp_scaling = True

    grad_norm: Tensor | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        max_grad_norm: float | None = None,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        self.max_grad_norm = max_grad_norm
        self._max_norm()
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm}

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            _check_group(param_group)
        except ValueError:
            self.param_groups.pop()
            raise

    @disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a gradient, and returns what `closure` returns."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self.grad_norm = self._update(list(self._gather())).float()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(set_to_none)
        # torch's loop first reads each gradient, which makes a Python object of it.
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but a learning rate that is a tensor stays that tensor."""
        rates = [group["lr"] for group in self.param_groups]
        saved: dict[str, Any] = {}

        def adapt(_: Optimizer) -> None:
            for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
                for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                    if state := self.state.get(parameter):
                        _adapt_state(state, saved["state"][key], parameter)
            _keep_rate_tensors(self.param_groups, rates)

        with (
            self.register_load_state_dict_pre_hook(lambda _, final: saved.update(final)),
            self.register_load_state_dict_post_hook(adapt, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _max_norm(self) -> float:
        if self.max_grad_norm is None:
            return math.inf
        if not self.max_grad_norm > 0:
            raise ValueError(
                "AdamW: expected max_grad_norm > 0, or None for no clipping, "
                f"but got {self.max_grad_norm}"
            )
        return float(self.max_grad_norm)

    def _gather(self) -> Iterator[tuple[Group, _C.AdamWLists]]:
        """The groups that have gradients."""
        place = 0
        for group in self.param_groups:
            params, amsgrad = group["params"], group["amsgrad"]
            if lists := _C.AdamWLists.gather(params, place, self.state, amsgrad, self._fill_state):
                yield group, lists
            place += len(params)

    def _fill_state(self, parameter: Tensor, amsgrad: bool) -> None:
        if _is_capturing(parameter):
            raise RuntimeError(
                "AdamW: take one step before capturing a CUDA graph. Otherwise every replay would "
                "create the state again"
            )
        if self.max_grad_norm is not None and is_fsdp1_shard(parameter):
            raise RuntimeError(
                "AdamW: max_grad_norm would see only this rank's part of a model in "
                "FullyShardedDataParallel. Use fully_shard, or the wrapper's clip_grad_norm_"
            )
        step = torch.zeros((), dtype=torch.float32, device=parameter.device)
        names, dtype = _MOMENTS[: 3 if amsgrad else 2], _moment_dtype(parameter)
        moments = {name: torch.zeros_like(parameter, dtype=dtype) for name in names}
        self.state[parameter].update(step=step, **moments)

    def _update(self, groups: list[tuple[Group, _C.AdamWLists]]) -> Tensor:
        """Returns the gradients' norm."""
        if not groups:
            return torch.zeros((), device="cpu")
        all_lists = [lists for _, lists in groups]
        if any(lists.has_subclasses for lists in all_lists):
            take_norm, update = _dtensors.gradient_norm, _dtensors.update
        else:
            take_norm, update = _C.AdamWLists.gradient_norm, _C.AdamWLists.update
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        norm = take_norm(all_lists, grad_scale)
        for group, lists in groups:
            if _is_capturing(norm):
                _check_capturable_rate(group)
            update(lists, norm, self._max_norm(), *_options(group), grad_scale, found_inf)
        return norm


def _options(group: Group) -> tuple[Any, ...]:
    """The arguments of the op `_adamw`, from `lr` to `maximize`."""
    lr = group["lr"]
    rate = (1.0, lr) if isinstance(lr, Tensor) and not lr.is_cpu else (float(lr), None)
    numbers = map(float, (*group["betas"], group["eps"], group["weight_decay"]))
    return *rate, *numbers, group["maximize"]


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _check_capturable_rate(group: Group) -> None:
    lr = group["lr"]
    # Schedulers add "initial_lr".
    if lr.is_cpu if isinstance(lr, Tensor) else "initial_lr" in group:
        raise RuntimeError(
            "AdamW: a CUDA graph would keep the present learning rate for ever. To change it "
            "between replays, build the optimizer with lr=torch.tensor(lr, device='cuda')"
        )


def _moment_dtype(parameter: Tensor) -> torch.dtype:
    """float16 has too small a range for a squared gradient."""
    return torch.float32 if parameter.dtype == torch.float16 else parameter.dtype


def _check_group(group: Group) -> None:
    if group["differentiable"]:
        raise ValueError("AdamW: differentiable=True is not supported. Use torch.optim.AdamW")
    if "max_grad_norm" in group:
        raise ValueError("AdamW: max_grad_norm covers all groups, so pass it to the optimizer")
    if len(set(group["params"])) != len(group["params"]):
        raise ValueError("AdamW: a parameter is in its group twice. List tied weights once")


def _adapt_state(state: dict[str, Tensor], saved: dict[str, Any], parameter: Tensor) -> None:
    """torch's loader may leave the step on the CPU, and casts moments to the parameter's dtype."""
    state["step"] = state["step"].to(parameter.device, torch.float32).reshape(())
    for name in state.keys() & _MOMENTS:
        if state[name].dtype != _moment_dtype(parameter):
            state[name] = saved[name].to(parameter.device, _moment_dtype(parameter))


def _keep_rate_tensors(groups: list[Group], rates: list[float | Tensor]) -> None:
    """A CUDA graph needs the rate on the GPU, wherever it was when it was saved or loaded."""
    held: dict[Tensor, float] = {}
    for group, rate in zip(groups, rates, strict=True):
        if isinstance(rate, Tensor):
            value = float(group["lr"])
            # Groups share the default rate's tensor, but their saved rates may differ.
            own = rate if held.setdefault(rate, value) == value else torch.empty_like(rate)
            group["lr"] = own.fill_(value)
