"""Reads a Scorecard as the pipeline that it is: its binning, and then its estimator."""

from __future__ import annotations

from typing import Any

from sklearn.pipeline import Pipeline

from shapquad.models.reading import Reading
from shapquad.readers.ancestry import classes_from
from shapquad.readers.common.refusals import no_reader, not_fitted
from shapquad.readers.sklearn import pipelines


def read(model: Any) -> Reading:
    """The raw output is the estimator's, such as log-odds, and not the points of `score`."""
    if "Scorecard" not in classes_from(model, "optbinning"):
        raise no_reader(model)
    if not model._is_fitted:
        raise not_fitted(model)
    return pipelines.read(Pipeline([("binning", _Binning(model)), ("model", model.estimator_)]))


class _Binning:
    """A scorecard's binning, with its values for special and missing cells."""

    def __init__(self, scorecard: Any) -> None:
        self._process = scorecard.binning_process_
        self._metrics = {
            "metric_special": scorecard._metric_special,
            "metric_missing": scorecard._metric_missing,
        }
        self.feature_names_in_ = list(self._process.variable_names)
        self.n_features_in_ = len(self.feature_names_in_)

    def transform(self, rows: Any) -> Any:
        return self._process.transform(rows, **self._metrics)
