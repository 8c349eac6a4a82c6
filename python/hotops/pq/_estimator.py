"""scikit-learn's estimator protocol, without importing scikit-learn."""

import copy
import inspect
from abc import ABC, abstractmethod
from typing import Any, TypeVar

from hotops._lockstep import Group, Lockstep

SomeEstimator = TypeVar("SomeEstimator", bound="Estimator")


class Estimator(ABC):
    # The default for an unpickled estimator, since pickles leave the group out.
    process_group: Group = None

    @property
    @abstractmethod
    def is_trained(self) -> bool: ...

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, without those of a nested encoder."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self: SomeEstimator, **params: Any) -> SomeEstimator:
        """Changes constructor arguments for the next fit."""
        known = self.get_params()
        for name in params:
            if name not in known:
                raise ValueError(f"expected a parameter among {list(known)}, but got {name!r}")
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.get_params().items())
        return f"{type(self).__name__}({arguments})"

    def __getstate__(self) -> dict[str, Any]:
        """A process group means nothing outside its job, so a pickle leaves it out."""
        return {name: value for name, value in vars(self).items() if name != "process_group"}

    def __copy__(self: SomeEstimator) -> SomeEstimator:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self: SomeEstimator, memo: dict[int, Any]) -> SomeEstimator:
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def _ranks(self, given: Group) -> Lockstep:
        return Lockstep(self.process_group if given is None else given)

    def __sklearn_clone__(self: SomeEstimator) -> SomeEstimator:
        return type(self)(**self.get_params())

    def __sklearn_is_fitted__(self) -> bool:
        return self.is_trained

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags, TransformerTags

        transforms = hasattr(self, "transform")
        return Tags(
            estimator_type=None if transforms else "clusterer",
            target_tags=TargetTags(required=False),
            transformer_tags=TransformerTags(preserves_dtype=[]) if transforms else None,
        )
