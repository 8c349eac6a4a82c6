"""scikit-learn's estimator protocol, without importing scikit-learn."""

import copy
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotops._arguments import checked_choice
from hotops._lockstep import Group, Lockstep
from hotops.pq._frames import CONTAINERS, FrameOutput, Names, check_names
from hotops.pq._io.model_file import Fields
from hotops.pq._io.source import Source

SomeEstimator = TypeVar("SomeEstimator", bound="Estimator")
SomeTransformer = TypeVar("SomeTransformer", bound="Transformer")


def not_fitted(message: str) -> ValueError:
    """In a program that uses scikit-learn, its NotFittedError, which is a ValueError too."""
    kind: type[ValueError] = getattr(
        sys.modules.get("sklearn.exceptions"), "NotFittedError", ValueError
    )
    return kind(message)


class Estimator(ABC):
    # The default for an unpickled estimator, since pickles leave the group out.
    process_group: Group = None
    _feature_names: Names | None = None

    @property
    @abstractmethod
    def is_trained(self) -> bool: ...

    @abstractmethod
    def _input_width(self) -> int:
        """How many columns the trained estimator takes."""

    @property
    def n_features_in_(self) -> int:
        if not self.is_trained:
            raise AttributeError(f"{type(self).__name__} has no n_features_in_ until it is fitted")
        return self._input_width()

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        if self._feature_names is None:
            raise AttributeError(
                f"{type(self).__name__} has feature_names_in_ only after a fit on named columns"
            )
        return np.array(self._feature_names, dtype=object)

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
        vars(twin).update(copy.deepcopy(Estimator.__getstate__(self), memo))
        return twin

    def _ranks(self, given: Group) -> Lockstep:
        return Lockstep(self.process_group if given is None else given)

    @staticmethod
    def _agreed_names(ranks: Lockstep, source: Source) -> Names | None:
        """The column names of a fit. A rank may give an array where others give frames."""
        named = [names for names in ranks.exchange(source.column_names) if names is not None]
        for names in named[1:]:
            check_names(f"each rank's {source.name}", names, named[0], "the others")
        return named[0] if named else None

    def _expect_fitted_names(self, source: Source) -> None:
        check_names(source.name, source.column_names, self._feature_names, "the fit")
        source.column_names = source.column_names or self._feature_names

    def _stored_names(self) -> Fields:
        return {} if self._feature_names is None else {"feature_names": self._feature_names}

    def _restore_names(self, fields: Fields) -> None:
        if (names := fields.get("feature_names")) is None:
            return
        width = self.n_features_in_
        if not isinstance(names, list) or [type(name) for name in names] != [str] * width:
            raise ValueError(f"expected feature_names to be a list of {width} strings")
        self._feature_names = tuple(names)

    def __sklearn_clone__(self: SomeEstimator) -> SomeEstimator:
        return type(self)(**self.get_params())

    def __sklearn_is_fitted__(self) -> bool:
        return self.is_trained


class Transformer(Estimator):
    # scikit-learn's ColumnTransformer reads the setting under this name.
    _sklearn_output_config: Mapping[str, str] = {}

    @abstractmethod
    def _output_width(self) -> int:
        """How many columns `transform` gives. It raises an error if the estimator is untrained."""

    def set_output(self: SomeTransformer, *, transform: str | None = None) -> SomeTransformer:
        """Makes `transform` return a "pandas" or "polars" frame, or an array again: "default"."""
        if transform is not None:
            container = checked_choice("transform", transform, CONTAINERS)
            self._sklearn_output_config = {"transform": container}
        return self

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        """The names of the result's columns. `input_features` are only checked against the fit."""
        width = self._output_width()
        if input_features is not None:
            given = tuple(np.asarray(input_features, dtype=object))
            if self._feature_names not in (None, given):
                raise ValueError("input_features is not equal to feature_names_in_")
            if len(given) != self.n_features_in_:
                raise ValueError(
                    f"input_features should have length equal to n_features_in_, "
                    f"{self.n_features_in_}, but has {len(given)}"
                )
        prefix = type(self).__name__.lower()
        return np.array([f"{prefix}{column}" for column in range(width)], dtype=object)

    def _frame_output(self) -> FrameOutput | None:
        """None unless `set_output` or scikit-learn's global setting asks for a data frame."""
        container = self._sklearn_output_config.get("transform")
        if container is None and (sklearn := sys.modules.get("sklearn")) is not None:
            container = sklearn.get_config()["transform_output"]
        if container in (None, "default"):
            return None
        container = checked_choice("transform_output", container, CONTAINERS)
        return FrameOutput(container, self.get_feature_names_out())

    def __sklearn_clone__(self: SomeTransformer) -> SomeTransformer:
        clone = super().__sklearn_clone__()
        return clone.set_output(transform=self._sklearn_output_config.get("transform"))

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags, TransformerTags

        return Tags(
            estimator_type=None,
            target_tags=TargetTags(required=False),
            transformer_tags=TransformerTags(preserves_dtype=[]),
        )
