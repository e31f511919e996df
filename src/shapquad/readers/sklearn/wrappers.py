"""Estimators that leave prediction to one other estimator, which may be of any kind."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shapquad.arrays import Ints
from shapquad.data import Table, as_table
from shapquad.models.reading import Reading
from shapquad.readers.ancestry import classes_from
from shapquad.readers.common.combining import on_columns, selected
from shapquad.readers.common.containers import as_input
from shapquad.readers.common.dispatch import read_model
from shapquad.readers.common.refusals import unsupported
from shapquad.readers.sklearn.estimators import input_names, library_class, n_inputs

# Wrappers that hand their input on unchanged, and the attributes that may hold the model inside.
_TRANSPARENT = {
    "BaseSearchCV": ("best_estimator_",),
    "TunedThresholdClassifierCV": ("estimator_",),
    "FixedThresholdClassifier": ("estimator_", "estimator"),  # it need not be fitted itself
    "FrozenEstimator": ("estimator",),
}
THRESHOLDED = ("TunedThresholdClassifierCV", "FixedThresholdClassifier")
ON_COLUMNS = ("RFE", "RFECV", "SelfTrainingClassifier", "RANSACRegressor")


def wrapped(model: Any) -> Any:
    """The model to which this one hands its input unchanged, or None."""
    kinds = classes_from(model, "sklearn")
    attributes = (name for kind in kinds for name in _TRANSPARENT.get(kind, ()))
    return next((vars(model)[name] for name in attributes if name in vars(model)), None)


def read(model: Any, read_inner: Callable[[Any], Reading] = read_model) -> Reading:
    if (inner := wrapped(model)) is not None:
        return read_inner(inner)
    kind = library_class(model).__name__
    if kind not in ON_COLUMNS:
        raise unsupported(model, "it kept no best estimator", "Search with refit=True")
    count, member = n_inputs(model), read_inner(model.estimator_)
    columns = np.flatnonzero(model.support_) if kind.startswith("RFE") else np.arange(count)
    view = selected if member.inputs.names else _selected_array
    return on_columns(member, columns, view, count, input_names(model))


def _selected_array(table: Table, columns: Ints) -> Table:
    return as_table(as_input(table.select(columns), None))
