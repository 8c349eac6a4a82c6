"""What a trace read from outside its arguments. Its result holds while that is unchanged."""

from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from torch import Tensor, nn

from hotops._patch._stock import Binding
from hotops._private_api import stored_member

# A step is an attribute's name, or a tuple that holds an item's key.
Path = tuple[str | tuple[Any], ...]

MISSING = object()  # The value of an attribute or item that doesn't exist.


def follow(value: Any, path: Path) -> Any:
    for step in path:
        if isinstance(step, str):
            value = getattr(value, step, MISSING)
        else:
            try:
                value = value[step[0]]
            except (LookupError, TypeError):
                return MISSING
    return value


def _comparable(value: Any) -> Any:
    """What a guard compares: the part of `value` that a copy of its module would share."""
    if isinstance(value, Tensor):
        return Tensor
    return value.__func__ if isinstance(value, MethodType) else value


@dataclass(eq=False)
class Guards:
    """Modules of one class share these, so a module's own values are reached by a path from it."""

    bindings: list[Binding] = field(default_factory=list)
    members: list[str] = field(default_factory=list)  # The module's own tensors and children.
    # A root, a path from it, and the value found there. A root of None means the module.
    readings: list[tuple[Any, Path, Any]] = field(default_factory=list)

    def bind(self, owner: Any, name: str, value: Any) -> None:
        if not any(each[0] is owner and each[1] == name for each in self.bindings):
            self.bindings.append((owner, name, value))

    def require(self, name: str) -> None:
        if name not in self.members:
            self.members.append(name)

    def read(self, root: Any, path: Path, value: Any) -> None:
        if not any(each[0] is root and each[1] == path for each in self.readings):
            self.readings.append((root, path, _comparable(value)))

    def hold(self, module: nn.Module | None) -> bool:
        """Cheap enough for every call. torch.compile traces it, and recompiles when it changes."""
        for name in self.members:
            if module is None or stored_member(module, name) is None:
                return False
        for root, path, expected in self.readings:
            value = module if root is None else root
            is_attribute = len(path) == 1 and type(path[0]) is str  # Most are. It saves a call.
            value = getattr(value, path[0], MISSING) if is_attribute else follow(value, path)  # type: ignore[arg-type]
            if value is not expected and _comparable(value) != expected:
                return False
        for owner, name, value in self.bindings:  # noqa: SIM110  (a generator takes twice as long)
            if getattr(owner, name) is not value:
                return False
        return True
