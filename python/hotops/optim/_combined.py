"""Several optimizers behind the interface of one."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch.optim import Optimizer

from hotops._private_api import optimizer_hooks, supports_amp_scaling

_SCALER_ATTRIBUTES = ("grad_scale", "found_inf")


class CombinedOptimizer(Optimizer):
    """Steps `optimizers` as one, for a scheduler, a GradScaler or a Trainer.

    `param_groups` lists their groups in order, `state` reads and writes their states, and the state
    dict has torch's usual layout.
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
        return {"defaults": self.defaults, "optimizers": self.optimizers, "_state": self._state}

    @functools.cached_property
    def _state(self) -> "_CombinedState":
        return _CombinedState(self.optimizers)

    # Properties, because an optimizer replaces its groups and its state when it loads.
    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> Any:
        return self._state

    @state.setter
    def state(self, value: Mapping[Any, Any]) -> None:
        entries = dict(value)
        self._state.clear()
        self._state.update(entries)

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
        self._state.hand_over()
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
        self._state.hand_over()
        extras = {key: value for key, value in self._state.unowned.items() if isinstance(key, str)}
        combined: dict[str, Any] = {"state": extras, "param_groups": []}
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
        saved_groups, saved_state = iter(state_dict["param_groups"]), dict(state_dict["state"])
        for optimizer in self.optimizers:
            groups = list(islice(saved_groups, len(optimizer.param_groups)))
            keys = [key for group in groups for key in group["params"] if key in saved_state]
            state = {key: saved_state.pop(key) for key in keys}
            optimizer.load_state_dict({"state": state, "param_groups": groups})
        self._state.unowned = saved_state
        for post_hook in optimizer_hooks(self, "load_state_dict_post"):
            post_hook(self)


class _CombinedState(MutableMapping[Any, Any]):
    """The optimizers' states as one. As in torch's defaultdict, reading a missing key adds it."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        # Entries whose key is in no group: a name, or a parameter that is about to join one.
        self.unowned: dict[Any, Any] = {}

    def hand_over(self) -> None:
        """Gives each optimizer the entries of parameters that have joined its groups since."""
        for key in list(self.unowned):
            self[key] = self.unowned.pop(key)

    def _parts(self) -> list[dict[Any, Any]]:
        return [*(optimizer.state for optimizer in self._optimizers), self.unowned]

    def _part_for(self, key: object) -> dict[Any, Any]:
        for part in self._parts():
            if key in part:
                return part
        for optimizer in self._optimizers:
            if any(key is p for group in optimizer.param_groups for p in group["params"]):
                return optimizer.state
        return self.unowned

    def __getitem__(self, key: Any) -> Any:
        return self._part_for(key).setdefault(key, {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self._part_for(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._part_for(key)[key]

    def __iter__(self) -> Iterator[Any]:
        return (key for part in self._parts() for key in part)

    def __len__(self) -> int:
        return sum(map(len, self._parts()))

    def __repr__(self) -> str:
        return repr(self.copy())

    def copy(self) -> dict[Any, Any]:
        return dict(self)

    # The inherited versions of these four would add a missing key.
    def __contains__(self, key: object) -> bool:
        return any(key in part for part in self._parts())

    def get(self, key: Any, default: Any = None) -> Any:
        return self._part_for(key).get(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        return self._part_for(key).pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self._part_for(key).setdefault(key, default)
