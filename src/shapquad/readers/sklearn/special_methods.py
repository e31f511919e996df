"""The estimators whose `predict` or `decision_function` does not follow from their own reading."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from shapquad.models.heads import TIE, Winner
from shapquad.models.reading import Reading
from shapquad.readers.common.combining import add_readings, apply_head
from shapquad.readers.common.dispatch import has_registered_reader, read_model
from shapquad.readers.common.methods import (
    method_of,
    numeric_labels,
    positive_class,
    read_method,
    response_of,
)
from shapquad.readers.common.refusals import refuse_overrides
from shapquad.readers.sklearn import pairwise, stacking, wrappers
from shapquad.readers.sklearn.estimators import library_class, require_fitted
from shapquad.readers.sklearn.pipelines import reader as pipelines

_SPECIAL = ("Pipeline", "StackingClassifier", "BaggingClassifier", "SVC", "NuSVC")


def read(model: Any, method: str) -> Reading | None:
    """The reading of this method, or None if `method_of` can derive it from the model's reading."""
    kind, read_inner = library_class(model).__name__, partial(read_method, method=method)
    is_special = kind in _SPECIAL + wrappers.ON_COLUMNS or wrappers.wrapped(model) is not None
    if not is_special or has_registered_reader(model):
        return None
    refuse_overrides(model, library_class(model))
    if kind in wrappers.THRESHOLDED and method == "predict":
        return _read_thresholded(model)
    if (inner := wrappers.wrapped(model)) is not None:
        return read_inner(inner)
    require_fitted(model)
    if kind == "Pipeline":
        return pipelines.read(model, read_inner)
    if kind in wrappers.ON_COLUMNS:
        return wrappers.read(model, read_inner)
    if kind == "StackingClassifier":
        return stacking.read_method_of_classifier(model, method)
    if kind == "BaggingClassifier" and method == "predict":  # by probabilities, and not by scores
        return method_of(model, response_of(model, read_model(model)), method)
    if kind in ("SVC", "NuSVC") and len(model.classes_) > 2:
        return pairwise.method_of_machine(model, read_model(model), method)
    return None


def _read_thresholded(model: Any) -> Reading:
    """The label is `pos_label` where that class's score is at least the threshold."""
    inner, method = wrappers.wrapped(model), model.response_method
    if method == "auto":
        method = "predict_proba" if hasattr(inner, "predict_proba") else "decision_function"
    middle = 0.5 if method == "predict_proba" else 0.0
    if hasattr(model, "best_threshold_"):
        threshold, positive = model.best_threshold_, model._curve_scorer._get_pos_label()
    else:
        threshold = middle if model.threshold == "auto" else model.threshold
        positive = model.pos_label
    score, labels = positive_class(read_method(inner, method)), numeric_labels(inner)
    if positive is not None and positive == inner.classes_[0]:
        score = add_readings([score], [-np.eye(1)], 2 * middle, has_output_axis=False)
        labels = labels[::-1]
    return apply_head(score, Winner(labels, threshold - 2 * TIE), 1)  # so that a tie is positive
