"""What KMeans and PQKMeans share: the attributes that a fit sets, and how they are stored."""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hotops._arguments import checked_choice, checked_int
from hotops.pq._estimator import Estimator
from hotops.pq._history import STOP_REASONS, Iteration, checked_history, checked_inertia
from hotops.pq._io.model_file import Arrays, Fields, stored_array
from hotops.pq._io.source import Array


class Fit(NamedTuple):
    inertia: float
    sizes: NDArray[np.int64]
    history: list[Iteration]
    stop_reason: str | None

    @classmethod
    def restored(cls, fields: Fields, arrays: Arrays, clusters: int) -> "Fit | None":
        if (fit := fields["fit"]) is None:
            return None
        sizes = stored_array(arrays, "cluster_sizes", "int64", (clusters,))
        checked_int("the smallest cluster size", sizes.min(), 0)
        return cls(
            checked_inertia(fit["inertia"]),
            sizes,
            checked_history(fit["history"], clusters),
            checked_choice("stop_reason", fit["stop_reason"], STOP_REASONS),
        )


class Clusterer(Estimator):
    verbose: int
    _labels: Array | None = None

    @property
    def is_trained(self) -> bool:
        return self._centers is not None

    @property
    def labels_(self) -> Any:
        """The cluster of each row of the fit: the very array that `fit_predict` returns."""
        if self._labels is None:
            raise AttributeError(
                f"{type(self).__name__} has labels_ only after a fit that computed them. "
                "Model files don't hold them: call predict"
            )
        return self._labels

    @abstractmethod
    def _checked_settings(self) -> Any:
        """A dataclass of the constructor's arguments that decide the result."""

    def _fitted_centers(self) -> NDArray[Any]:
        if self._centers is None:
            raise AttributeError(
                f"{type(self).__name__} has no cluster_centers_ until it is fitted"
            )
        return self._centers

    def _adopt(self, centers: NDArray[Any] | None, fit: Fit | None = None) -> None:
        self._centers = centers
        self._labels = self._feature_names = None
        self.inertia_ = None if fit is None else fit.inertia
        self.cluster_sizes_ = None if fit is None else fit.sizes
        self.history_ = [] if fit is None else fit.history
        self.n_iter_ = None if fit is None else len(fit.history)
        self.stop_reason_ = None if fit is None else fit.stop_reason

    def _stored_with(
        self, encoder: tuple[Fields | None, Arrays], centers: NDArray[Any], **fitted_settings: Any
    ) -> tuple[Fields, Arrays]:
        encoder_fields, arrays = encoder
        arrays["centers"] = centers
        fit = None
        if self.cluster_sizes_ is not None:
            arrays["cluster_sizes"] = self.cluster_sizes_
            fit = {
                "inertia": self.inertia_,
                "history": self.history_,
                "stop_reason": self.stop_reason_,
            }
        settings = {
            **vars(self._checked_settings()),
            **fitted_settings,
            "k": len(centers),
            "verbose": bool(self.verbose),
        }
        fields = {"encoder": encoder_fields, "settings": settings, "fit": fit}
        return fields | self._stored_names(), arrays

    def __getstate__(self) -> dict[str, Any]:
        """A pickle must open on a machine without a GPU."""
        state = super().__getstate__()
        if isinstance(self._labels, Tensor):
            state["_labels"] = self._labels.cpu()
        return state

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags

        return Tags(estimator_type="clusterer", target_tags=TargetTags(required=False))
