"""A survival model's curve at chosen times, as a model with one output for each time."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Floats
from shapquad.models.products import finite_numbers
from shapquad.models.reading import Reading
from shapquad.readers import register_reader
from shapquad.readers.common.refusals import refuse_overrides


class SurvivalCurve:
    """The probability of surviving each of `times`, which can be explained like any other model.

    Args:
        model: A fitted scikit-survival model with `predict_survival_function`, or a pipeline that
            ends in one.
        times: A number, or a list of distinct ones, which then name the outputs.
    """

    def __init__(self, model: Any, times: ArrayLike) -> None:
        if not hasattr(model, "predict_survival_function"):
            raise TypeError(
                f"SurvivalCurve needs a model with predict_survival_function, and this "
                f"{type(model).__name__} has none."
            )
        self.model, self.times = model, finite_numbers("times", times)
        if self.times.ndim > 1 or not 0 < self.times.size == len(np.unique(self.times)):
            raise ValueError("times must be a number, or a list of distinct numbers.")

    def __getattr__(self, name: str) -> Any:
        if name in ("n_features_in_", "feature_names_in_"):
            return getattr(self.model, name)
        raise AttributeError(f"A SurvivalCurve has no attribute {name!r}.")

    def predict(self, X: Any) -> Floats:
        """`(n, len(times))` probabilities, or `(n,)` for a single number."""
        curves = self.model.predict_survival_function(X)
        return np.reshape([curve(self.times) for curve in curves], (-1, *self.times.shape))

    def __repr__(self) -> str:
        return f"SurvivalCurve({type(self.model).__name__}, {self.times.tolist()})"


def _read(curve: SurvivalCurve) -> Reading:
    refuse_overrides(curve, SurvivalCurve)
    return import_module("shapquad.readers.sksurv").read_curve(curve.model, curve.times)


register_reader(SurvivalCurve, _read)
