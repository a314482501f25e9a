"""The caller's regression model, as the function that the extension calls for each fold."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np

from .._types import Array

FitPredict: TypeAlias = Callable[[Array, Array, Array], Array]


class Regressor(Protocol):
    """An object with the `fit` and `predict` methods of scikit-learn."""

    def fit(self, features: Any, target: Any, /) -> object: ...

    def predict(self, features: Any, /) -> Any: ...


def wrap_regressor(regressor: Regressor | None) -> FitPredict | None:
    if regressor is None:
        return None
    if isinstance(regressor, type):
        raise TypeError(
            f"regressor must be an instance, such as {regressor.__name__}(), not a class"
        )
    if not all(callable(getattr(regressor, method, None)) for method in ("fit", "predict")):
        raise TypeError(f"regressor must have the methods fit and predict, not {regressor!r:.60}")
    return partial(_fit_predict, regressor)


def _fit_predict(
    regressor: Regressor, features: Array, target: Array, test_features: Array
) -> Array:
    """Fits a copy, so that the caller's object is unchanged and threads share no state."""
    # scikit-learn's clone also drops a fitted state, which `warm_start` would carry between folds.
    model = getattr(regressor, "__sklearn_clone__", partial(deepcopy, regressor))()
    model.fit(features, target)
    return np.array(model.predict(test_features), dtype=np.float64).ravel()
