"""Reads scikit-optimize's forests and boosting, whose `predict` only adds options."""

from __future__ import annotations

from typing import Any

from shapquad.models.reading import Reading
from shapquad.readers.common.dispatch import read_model
from shapquad.readers.common.refusals import no_reader, not_fitted, unsupported
from shapquad.readers.sklearn.forests import read_mean

_MEDIAN = 0.5  # the quantile that `predict` returns


def read(model: Any) -> Reading:
    from skopt import learning

    if isinstance(model, learning.RandomForestRegressor | learning.ExtraTreesRegressor):
        if not hasattr(model, "estimators_"):
            raise not_fitted(model)
        return read_mean(model)
    if not isinstance(model, learning.GradientBoostingQuantileRegressor):
        raise no_reader(model)
    if not hasattr(model, "regressors_"):
        raise not_fitted(model)
    if _MEDIAN not in model.quantiles:
        reason = "it predicts the median, which is not among its quantiles"
        raise unsupported(model, reason, "Explain one of its regressors_", can_be_called=False)
    return read_model(model.regressors_[list(model.quantiles).index(_MEDIAN)])
