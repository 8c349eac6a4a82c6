"""Several optimizers behind the interface of one."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hotops._private_api import optimizer_hooks, supports_amp_scaling

_SCALER_ATTRIBUTES = ("grad_scale", "found_inf")


class CombinedOptimizer(Optimizer):
    """Steps `optimizers` as one, for a scheduler, a GradScaler or a Trainer.

    `param_groups` lists their groups in order, and the state dict has torch's usual layout.
    """

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self.optimizers = tuple(optimizers)
        if not self.optimizers:
            raise ValueError("CombinedOptimizer: expected at least one optimizer")
        for optimizer in self.optimizers:
            if not isinstance(optimizer, Optimizer):
                raise TypeError(
                    f"CombinedOptimizer: expected optimizers, but got a {type(optimizer).__name__}"
                )
        owned = [{p for g in each.param_groups for p in g["params"]} for each in self.optimizers]
        if sum(map(len, owned)) != len(set().union(*owned)):
            raise ValueError("CombinedOptimizer: a parameter is in more than one optimizer")
        shared_defaults = {
            name: value
            for name, value in self.optimizers[0].defaults.items()
            if all(name in optimizer.defaults for optimizer in self.optimizers)
        }
        # Sets up torch's hooks, without the groups and state of its own that __init__ would make.
        self.__setstate__({"defaults": shared_defaults})

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "optimizers": self.optimizers}

    # Properties, because an optimizer replaces its groups and its state when it loads.
    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        return {p: state for optimizer in self.optimizers for p, state in optimizer.state.items()}

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return all(supports_amp_scaling(each) for each in self.optimizers)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise TypeError("CombinedOptimizer: add the group to one of its `optimizers` instead")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Calls `closure` once, steps each optimizer, and returns what `closure` returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        scaling = {name: getattr(self, name) for name in _SCALER_ATTRIBUTES if hasattr(self, name)}
        for optimizer in self.optimizers:
            vars(optimizer).update(scaling)
            try:
                optimizer.step()
            finally:
                for name in scaling:
                    delattr(optimizer, name)
        return loss

    def state_dict(self) -> dict[str, Any]:
        for pre_hook in optimizer_hooks(self, "state_dict_pre"):
            pre_hook(self)
        combined: dict[str, Any] = {"state": {}, "param_groups": []}
        for optimizer in self.optimizers:
            first = sum(len(group["params"]) for group in combined["param_groups"])
            saved = optimizer.state_dict()
            combined["state"] |= {first + key: state for key, state in saved["state"].items()}
            combined["param_groups"] += [
                group | {"params": [first + key for key in group["params"]]}
                for group in saved["param_groups"]
            ]
        for post_hook in optimizer_hooks(self, "state_dict_post"):
            combined = post_hook(self, combined) or combined
        return combined

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = state_dict.copy()
        for pre_hook in optimizer_hooks(self, "load_state_dict_pre"):
            state_dict = pre_hook(self, state_dict) or state_dict
        sizes = [len(group["params"]) for group in self.param_groups]
        saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        if saved_sizes != sizes:
            raise ValueError(
                f"CombinedOptimizer: expected saved groups of {sizes} parameters, "
                f"but got {saved_sizes}"
            )
        saved_groups, saved_state = iter(state_dict["param_groups"]), state_dict["state"]
        for optimizer in self.optimizers:
            groups = list(islice(saved_groups, len(optimizer.param_groups)))
            keys = [key for group in groups for key in group["params"] if key in saved_state]
            state = {key: saved_state[key] for key in keys}
            optimizer.load_state_dict({"state": state, "param_groups": groups})
        for post_hook in optimizer_hooks(self, "load_state_dict_post"):
            post_hook(self)
